// A kernel with a copy of its arguments, in a form that the runtime can queue and replay.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include "optimized/sim/device/vector_types.h"

namespace firstdiff::sim {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
};

struct KernelArgument {
  std::span<const std::byte> bytes;  // Within KernelCall::bound.
  bool is_pointer;
};

struct KernelCall {
  const void* kernel;
  const std::type_info* signature;
  LaunchShape shape;
  void (*run_thread)(const void* bound);
  std::shared_ptr<const void> bound;
  std::vector<KernelArgument> arguments;
  bool overlapped = false;  // A GPU might start it early. The emulator only notes that in its log.
};

// args[i] points at the value of parameter i.
template <class... Params, size_t... kIndex>
KernelCall bind_kernel(void (*kernel)(Params...), const LaunchShape& shape, [[maybe_unused]] void** args,
                       std::index_sequence<kIndex...> /*indices*/) {
  static_assert((std::is_trivially_copyable_v<Params> && ...), "kernel arguments are copied as bytes");
  struct Bound {
    void (*kernel)(Params...);
    std::tuple<Params...> values;
  };
  const auto bound = std::make_shared<const Bound>(Bound{kernel, {*static_cast<Params*>(args[kIndex])...}});
  const auto run_thread = [](const void* erased) {
    const auto* call = static_cast<const Bound*>(erased);
    call->kernel(std::get<kIndex>(call->values)...);
  };
  return {reinterpret_cast<const void*>(kernel),
          &typeid(void(Params...)),
          shape,
          run_thread,
          bound,
          {KernelArgument{std::as_bytes(std::span(&std::get<kIndex>(bound->values), 1)),
                          std::is_pointer_v<Params>}...}};
}

}  // namespace firstdiff::sim
