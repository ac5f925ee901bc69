#include "optimized/plan/builder.h"

#include "optimized/kernels/few_rows.h"
#include "optimized/kernels/matmul.h"

namespace firstdiff::gpu {

Output PlanBuilder::temporary(std::string_view name, int64_t width) {
  const DType precision = resources.config.precision, type = decoding() ? DType::f32 : precision;
  return {precision, {workspace.bytes(name, byte_size(type, workspace.rows() * width)), width, type}};
}

Output PlanBuilder::stage(Stage stage) {
  // The embedding and every layer's output are the one residual stream.
  const std::string_view name = name_of(stage == Stage::embed ? Stage::output : stage);
  Output out = temporary(name, width(stage));
  out.tap = tap(stage);
  return out;
}

Output PlanBuilder::tap_only(Stage stage) { return {resources.config.precision, {}, tap(stage)}; }

NormWeights PlanBuilder::norm_weights(const Norm& norm) const {
  const bool weighted = !norm.weight.empty();
  return {.weight = weighted ? vector(norm.weight) : resources.weights.ones(norm.group_size()),
          .size = norm.group_size(),
          .offset = weighted ? static_cast<float>(norm.offset) : 0,
          .eps = static_cast<float>(norm.eps),
          .bias = vector(norm.bias),
          .centred = norm.centred,
          .length = static_cast<int>(norm.weight.size())};
}

Named<RmsNorm> PlanBuilder::norm(Stage id, const Norm& norm, const Rows& x) {
  return {std::string(name_of(id)),
          {.rows = batch.rows, .width = width(id), .x = x, .norm = norm_weights(norm), .out = stage(id)}};
}

Projection PlanBuilder::projection(const Linear& linear, const Output& out, const Rows& input) const {
  Projection projection = stack({&linear});
  projection.input = input;
  projection.out = out;
  return projection;
}

Projection PlanBuilder::stack(const std::vector<const Linear*>& linears) const {
  std::vector<const Parameters*> biases, factors;
  for (const Linear* linear : linears) {
    biases.push_back(&linear->bias);
    factors.push_back(&linear->scale);
  }
  Weights& weights = resources.weights;
  return {
      .weight = weights.stack(linears), .bias = weights.vectors(biases), .factors = weights.vectors(factors)};
}

Named<Projection> PlanBuilder::projection(Stage id, const Linear& linear, const Rows& input) {
  return {std::string(name_of(id)), projection(linear, stage(id), input)};
}

Conv PlanBuilder::conv(const Convolution& weights, const Rows& x, const Output& out) const {
  const SlotRows window = state_rows(Stage::conv_state);
  return {.batch = batch,
          .width = static_cast<int>(weights.kernel.size()) / weights.taps,
          .taps = weights.taps,
          .weight = vector(weights.kernel),
          .channel_stride = weights.taps,
          .tap_stride = 1,
          .history = {x, window},
          .out = out,
          .next = decoding() ? window : SlotRows{},
          .bias = vector(weights.bias)};
}

Scan PlanBuilder::scan(const HeadMap& map, int key_size, int value_size) {
  return {.batch = batch,
          .map = map,
          .key_size = key_size,
          .value_size = value_size,
          .scale = 1,
          .before = recurrent_state(),
          .after = recurrent_state(),
          .out = stage(Stage::scan)};
}

void PlanBuilder::add_conv(const Conv& conv) {
  add("conv", conv);
  if (!decoding()) add("conv_state", StoreWindow{batch, conv.width, conv.history, conv.history.window});
}

void PlanBuilder::project(std::string_view name, const Input& input,
                          const std::vector<Named<Projection>>& projections) {
  if (decoding()) {
    add(name, fuse(input, projections));
    return;
  }
  if (input.norm) add(input.norm->name, input.norm->params);
  for (const Named<Projection>& each : projections) {
    Projection projection = each.params;
    if (!projection.input.data) projection.input = input.rows;
    add_matmul(each.name, projection);
  }
}

void PlanBuilder::add_matmul(std::string_view name, const Projection& projection) {
  const auto scratch = [&](std::string_view use, int64_t rows, int64_t width, DType type) {
    return Rows{workspace.bytes(use, byte_size(type, rows * width)), width, type};
  };
  const Matrix& weight = projection.weight;
  MatMul matmul{batch.rows, projection};
  if (weight.type != projection.input.type) {
    // Converting a weight moves several times its bytes, which a few rows do not repay.
    if (batch.rows <= kFewRows) return add(name, matmul);
    matmul.converted = scratch("converted weight", weight.rows, weight.columns, projection.input.type);
  }
  if (!projection.is_plain()) {
    matmul.products = scratch("products", workspace.rows(), weight.rows, DType::f32);
  }
  add(name, matmul);
}

MatVec PlanBuilder::fuse(const Input& input, const std::vector<Named<Projection>>& projections) const {
  if (projections.size() > MatVec::kMostProjections) throw std::logic_error("too many projections to fuse");
  MatVec fused{.rows = batch.rows};
  if (input.norm) fused.prologue = input.norm->params;
  for (const Named<Projection>& each : projections) {
    Projection& projection = fused.projections[fused.count++] = each.params;
    if (!input.norm && !projection.input.data) projection.input = input.rows;
  }
  return fused;
}

}  // namespace firstdiff::gpu
