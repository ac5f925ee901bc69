#include "harness/diagnose/suspects.h"

#include <algorithm>

namespace firstdiff {

std::vector<TensorId> untapped_sources(const Evidence& evidence, int node, TensorId id) {
  std::map<int, TensorId> found;  // by dataflow order
  const auto is_tapped = [&](TensorId input) {
    return evidence.has(node, input) ||
           std::ranges::any_of(evidence.schema.all(), [&](const StageInfo& other) {
             return other.source == input && other.is_copy() && evidence.has(node, other.id);
           });
  };
  const StageInfo& traced = evidence.schema.at(id);
  if (traced.is_copy() && evidence.has(node, *traced.source)) return {};
  for (std::vector<TensorId> open{traced.is_copy() ? *traced.source : id}; !open.empty();) {
    const StageInfo& stage = evidence.schema.at(open.back());
    open.pop_back();
    for (const TensorId input : stage.inputs) {
      if (!found.contains(evidence.schema.order(input)) && !is_tapped(input) &&
          found.emplace(evidence.schema.order(input), input).second)
        open.push_back(input);
    }
  }
  std::vector<TensorId> sources(found.size());
  std::ranges::transform(found, sources.begin(), [](const auto& each) { return each.second; });
  return sources;
}

bool inputs_are_tapped(const Evidence& evidence, int node, TensorId id) {
  return std::ranges::all_of(untapped_sources(evidence, node, id),
                             [&](TensorId source) { return evidence.schema.at(source).source.has_value(); });
}

std::vector<TensorId> next_taps(const std::vector<TensorId>& sources) {
  std::vector<TensorId> outputs = sources;
  std::erase_if(outputs, [](TensorId id) { return id.stage != Stage::output; });
  return outputs.empty() ? sources : outputs;
}

}  // namespace firstdiff
