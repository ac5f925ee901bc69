// Each operation of core/model/operations.h has one file here, with three things:
//  - `describe` lists its tensors and their equations, from its input `x` to `out`, and returns its name;
//  - `forward` computes them, as calls on a Pass;
//  - an OwnFormula for each convention: a formula of its own that some engines change on purpose.
#pragma once

#include "core/model/model.h"
#include "core/schema.h"
#include "reference/ops/equations.h"
#include "reference/pass.h"

namespace firstdiff::reference {

// Appends tensors to a schema, each with the stages of its layer that it is computed from. The result of a
// call is valid until the next.
class Tensors {
 public:
  using From = std::vector<Stage>;

  explicit Tensors(int hidden) : hidden(hidden) {}

  StageInfo& add(Stage stage, const From& from, StageInfo info);
  StageInfo& channels(Stage stage, const From& from, int width);
  StageInfo& heads(Stage stage, const From& from, int count, int size);
  StageInfo& next(Stage stage, int width);  // computed from the one before it, whichever layer that is in
  StageInfo& cache(Stage stage, Stage source, int count, int size);
  StageInfo& window(Stage stage, Stage source, int rows, int width);
  // Says what the last tensor is, for people to read. $0, $1 and so on stand for its inputs, in their order.
  // A cache and a window say so themselves.
  void is(std::string equation) { equations[last().id] = std::move(equation); }
  // Adds a tensor that is the product of the one before it.
  void project(Stage stage, std::string_view name, const Linear& linear);
  StageInfo& last() { return all.back(); }
  TensorId previous() const { return all.at(all.size() - 2).id; }  // the one before the last

  const int hidden;
  int layer = kNoLayer;
  std::vector<StageInfo> all;
  std::map<TensorId, std::string> equations;
};

#define FIRSTDIFF_OPERATION(Op)                                           \
  std::string_view describe(Tensors& t, const Op& m, Stage x, Stage out); \
  Matrix forward(Pass& pass, const Op& m, const Matrix& x, Stage out)

FIRSTDIFF_OPERATION(Attention);
FIRSTDIFF_OPERATION(LatentAttention);
FIRSTDIFF_OPERATION(GatedDeltaNet);
FIRSTDIFF_OPERATION(Mamba1);
FIRSTDIFF_OPERATION(Rwkv6);
FIRSTDIFF_OPERATION(Mamba2);
FIRSTDIFF_OPERATION(ShortConv);
FIRSTDIFF_OPERATION(Rwkv7);
FIRSTDIFF_OPERATION(Mlp);
FIRSTDIFF_OPERATION(Experts);
FIRSTDIFF_OPERATION(ChannelMix);
FIRSTDIFF_OPERATION(EmbeddingGate);
#undef FIRSTDIFF_OPERATION

// The tensor layer_embeddings, which each EmbeddingGate reads. `h` is the first layer's input.
void describe(Tensors& t, const LayerEmbeddings& m);
void embed_for_layers(Pass& pass, const LayerEmbeddings& m, std::span<const int32_t> tokens, const Matrix& h);

struct Formula {
  Convention convention;
  void (*apply)(const Model& model, Site site, Edits::Subject subject);
  bool (*was_default)(const Model& model) = nullptr;  // in release 0.1.0, whose traces are judged by it
};

// A constant of this type at namespace scope makes its formula one of `formulas()`.
struct OwnFormula {
  explicit OwnFormula(Formula formula);
};

const std::vector<Formula>& formulas();  // by name

// The first operation of this type in any layer; null if there is none.
template <class Op>
const Op* first_of(const Model& model) {
  for (const Layer& layer : model.layers) {
    if (const Op* found = layer.find<Op>()) return found;
  }
  return nullptr;
}

}  // namespace firstdiff::reference
