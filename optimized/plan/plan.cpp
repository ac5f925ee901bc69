#include "optimized/plan/plan.h"

#include <algorithm>

namespace firstdiff::gpu {

std::vector<Operation>::iterator Plan::find(int layer, std::string_view name) {
  const auto found = std::ranges::find_if(
      operations, [&](const Operation& each) { return each.layer == layer && each.name == name; });
  if (found == operations.end()) {
    throw std::logic_error("the plan has no operation " + std::string(name) + " in layer " +
                           std::to_string(layer));
  }
  return found;
}

void Plan::drop(int layer, std::string_view name) { operations.erase(find(layer, name)); }

void Plan::insert_before(std::string_view name, Operation operation) {
  const auto at = find(operation.layer, name);
  operations.insert(at, std::move(operation));
}

void Plan::insert_after(std::string_view name, Operation operation) {
  const auto at = find(operation.layer, name) + 1;
  operations.insert(at, std::move(operation));
}

void Plan::launch(const Device& device) const {
  for (const Operation& operation : operations) operation.launcher(operation.params, device);
}

}  // namespace firstdiff::gpu
