// Gemma 4's per-layer embeddings. Before the first layer, each token gets P channels e for every layer:
//
//   e = (norm(W h / √D) + √P · its row of a second table) / √2
//
// A layer's last sublayer then computes W_out (f(W_gate x) ⊙ e).
#include <fmt/format.h>

#include <cmath>
#include <numbers>

#include "reference/ops/ops.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {
namespace {

Stage embeddings_stage() {
  static const Stage stage = own_stage("layer_embeddings");
  return stage;
}

}  // namespace

void describe(Tensors& t, const LayerEmbeddings& m) {
  const int size = m.norm.group_size();
  t.add(embeddings_stage(), {Stage::embed},
        {.row = {m.projection.outputs() / size, size}, .axes = {"token", "layer", "channel"}});
  t.is(fmt::format("(norm({} / √{}) + √{} · the token's row of the second table) / √2",
                   text::product("proj", m.projection), t.hidden, size));
}

void embed_for_layers(Pass& pass, const LayerEmbeddings& m, std::span<const int32_t> tokens,
                      const Matrix& h) {
  const Stage stage = embeddings_stage();
  // An engine may hold each constant as an activation.
  const auto times_constant = [&](Site site, double constant, const Matrix& x) {
    pass.rounding().stored(stage, {&constant, 1});
    return pass.value(site, pass.constant(site, constant) * x);
  };
  Matrix rows = look_up(pass, stage, m.table, tokens);
  rows = times_constant({stage, "the scaled row"}, std::sqrt(m.norm.group_size()),
                        pass.value({stage, "the table's row"}, rows));

  Matrix projected = pass.linear({stage, "the projection"}, m.projection, h);
  projected = times_constant({stage, "the scaled projection"}, 1 / std::sqrt(h.cols()), projected);
  projected = pass.norm({stage, "the norm"}, m.norm, projected);
  times_constant(stage, 1 / std::numbers::sqrt2,
                 pass.add({stage, "the sum"}, projected, rows, {"the projection", "the table's row"}));
}

std::string_view describe(Tensors& t, const EmbeddingGate& m, Stage x, Stage out) {
  t.channels(Stage::ple_gate, {x}, m.gate.outputs()).bends = true;
  t.is(text::product("gate", m.gate));
  t.next(Stage::ple_act, m.gate.outputs()).inputs.push_back({kNoLayer, embeddings_stage()});
  t.is(fmt::format("{} ⊙ $1[{}]", text::activated(m.activation, "$0"), m.index));
  t.project(out, "out", m.out);
  return "per-layer embedding";
}

Matrix forward(Pass& pass, const EmbeddingGate& m, const Matrix& x, Stage out) {
  const Stage stage = Stage::ple_act;
  const Matrix gate =
      pass.activate({stage, "the gate"}, m.activation, pass.linear(Stage::ple_gate, m.gate, x));
  const Matrix all = pass.earlier({stage, "each layer's embedding"}, {kNoLayer, embeddings_stage()});
  const Index size = gate.cols(), layers = all.cols() / size;
  Index index = m.index;
  if (pass.departs({stage, "the layer takes the next one's embedding"}, Departure::mapping)) index += 1;
  if (pass.departs({stage, "the layer takes the previous one's embedding"}, Departure::mapping))
    index += layers - 1;
  if (pass.departs({stage, "the layer takes the first one's embedding"}, Departure::mapping)) index = 0;
  return pass.linear(out, m.out, pass.multiply(stage, gate, all.middleCols(index % layers * size, size)));
}

}  // namespace firstdiff::reference
