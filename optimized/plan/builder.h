// The vocabulary in which layers write their part of a forward plan.
#pragma once

#include <optional>

#include "core/model/model.h"
#include "optimized/kernels/conv.h"
#include "optimized/kernels/matvec.h"
#include "optimized/kernels/scan.h"
#include "optimized/memory/state_store.h"
#include "optimized/memory/weights.h"
#include "optimized/memory/workspace.h"
#include "optimized/plan/plan.h"

namespace firstdiff::gpu {

// What outlives a pass.
struct Resources {
  const Model& model;
  const Schema& stages;
  const EngineConfig& config;
  const Device& device;
  Weights& weights;
  const StateStore& state;
};

// Parameters, with the name of the operation that they become when they are not fused.
template <class Params>
struct Named {
  std::string name;
  Params params;
};

// What projections take: the result of a norm that is still to be planned, or rows that are there already.
struct Input {
  Input() = default;  // each projection has its own
  explicit Input(const Rows& rows) : rows(rows) {}
  explicit Input(const Named<RmsNorm>& norm) : norm(norm), rows(norm.params.out.buffer) {}

  std::optional<Named<RmsNorm>> norm;
  Rows rows;
};

class PlanBuilder {
 public:
  PlanBuilder(const Resources& resources, Workspace& workspace, PlanKind kind, const Batch& batch)
      : resources(resources), workspace(workspace), batch(batch), plan{kind} {}

  bool decoding() const { return plan.kind == PlanKind::decode; }
  bool tuned() const { return resources.device.switches().tuned; }

  template <class Params>
  void add(std::string_view name, const Params& params) {
    plan.operations.push_back(Operation::of(layer, std::string(name), params));
  }

  // Values. Decode's buffers are f32 words that hold rounded values, so that no product has to convert its
  // input.
  Output temporary(std::string_view name, int64_t width);
  int width(Stage stage) const { return static_cast<int>(resources.stages.at({layer, stage}).width()); }
  Output stage(Stage stage);     // a buffer and a tap
  Output tap_only(Stage stage);  // for a value that stays inside its kernel
  Rows tap(Stage stage) { return workspace.tap({layer, stage}); }
  SlotRows state_rows(Stage stage) const { return resources.state.rows({layer, stage}); }
  RecurrentState recurrent_state() const {
    return resources.state.recurrent({layer, Stage::recurrent_state});
  }
  const float* vector(const Parameters& values) const { return resources.weights.vector(values); }

  // Parameters of operations.
  NormWeights norm_weights(const Norm& norm) const;
  Named<RmsNorm> norm(Stage id, const Norm& norm, const Rows& x);
  Projection projection(const Linear& linear, const Output& out, const Rows& input = {}) const;
  Projection stack(const std::vector<const Linear*>& linears) const;  // with no input or output
  Named<Projection> projection(Stage id, const Linear& linear, const Rows& input = {});
  Conv conv(const Convolution& weights, const Rows& x, const Output& out) const;  // with the layer's window
  Scan scan(const HeadMap& map, int key_size, int value_size);                    // with the layer's state

  // The input's norm, if any, then projections, of the input unless they have their own. Decode does it all
  // in one operation, `name`; prefill has one operation for each.
  void project(std::string_view name, const Input& input, const std::vector<Named<Projection>>& projections);
  MatVec fuse(const Input& input, const std::vector<Named<Projection>>& projections) const;
  void add_matmul(std::string_view name, const Projection& projection);
  void add_conv(const Conv& conv);  // "conv", and in prefill "conv_state"

  const Resources& resources;
  Workspace& workspace;
  const Batch batch;
  Plan plan;
  int layer = kNoLayer;
  Stage result = Stage::mixer_out;  // of the branch that is being planned
};

}  // namespace firstdiff::gpu
