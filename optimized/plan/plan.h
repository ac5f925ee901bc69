// Device work as data: a list of named operations, which can be read and edited before it is launched.
#pragma once

#include <any>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "optimized/gpu/device.h"

namespace firstdiff::gpu {

struct Operation {
  int layer = 0;  // or kNoLayer
  std::string name;
  std::any params;
  void (*launcher)(const std::any& params, const Device& device) = nullptr;

  // `Params` is any struct with an overload of enqueue(params, device).
  template <class Params>
  static Operation of(int layer, std::string name, const Params& params) {
    return {layer, std::move(name), params, [](const std::any& held, const Device& device) {
              enqueue(std::any_cast<const Params&>(held), device);
            }};
  }
};

enum class PlanKind {
  decode,   // one token of each of a few sequences; built once for each number of them, and captured
  prefill,  // the longer pieces of a batch; built for each pass
  // These move state, with one Copy for each layer and state.
  reset,
  fork,
  save,
  restore,
  anchor,  // keeps windows and recurrent states for a later rollback
  rollback,
};

// Asking for an operation that the plan lacks, or for the wrong parameters, throws std::logic_error.
struct Plan {
  PlanKind kind = PlanKind::decode;
  std::vector<Operation> operations;

  template <class Params>
  Params* get_if(int layer, std::string_view name) {  // null for parameters of another type
    return std::any_cast<Params>(&find(layer, name)->params);
  }
  template <class Params>
  Params& get(int layer, std::string_view name) {
    if (auto* params = get_if<Params>(layer, name)) return *params;
    throw std::logic_error("operation " + std::string(name) + " has parameters of another type");
  }
  void drop(int layer, std::string_view name);
  void insert_before(std::string_view name, Operation operation);  // `name` is in the operation's layer
  void insert_after(std::string_view name, Operation operation);

  // Does not wait for the device.
  void launch(const Device& device) const;

 private:
  std::vector<Operation>::iterator find(int layer, std::string_view name);
};

using PlanHook = std::function<void(Plan&)>;

}  // namespace firstdiff::gpu
