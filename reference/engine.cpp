#include "reference/engine.h"

#include <algorithm>
#include <map>

#include "reference/builtin.h"
#include "reference/linalg/parallel.h"

namespace firstdiff::reference {
namespace {

struct Sequence {
  Tokens tokens;
  std::map<TensorId, Matrix> states;
};

// The matrix itself, and no copy: a long step's tensors and caches are most of the engine's memory.
TensorView view_of(const Matrix& value, const StageInfo& stage) {
  Shape shape = stage.row;
  shape.insert(shape.begin(), value.rows());
  return {DType::f64, shape, std::as_bytes(elements(value))};
}

class SequenceTaps : public Taps {
 public:
  SequenceTaps(const Schema& table, Sequence& sequence, int seq, Sink* sink, bool all)
      : table_(table), sequence_(sequence), seq_(seq), sink_(sink), all_(all) {}

  int layer = kNoLayer;

  bool tap(Stage stage, Matrix& value) override {
    if (table_.at({layer, stage}).read_later) kept_[{layer, stage}] = value;
    if (sink_ && (all_ || stage == Stage::logits))
      sink_->tensor(seq_, {layer, stage}, view_of(value, table_.at({layer, stage})));
    return false;
  }
  Matrix earlier(TensorId id) override { return kept_.at(id); }
  Matrix load(Stage state, const Segment&) override { return std::move(sequence_.states[{layer, state}]); }
  bool store(Stage state, const Segment&, Matrix& value) override {
    Matrix& kept = sequence_.states[{layer, state}];
    if (table_.at({layer, state}).kind == StageKind::cache) {
      kept = value;
    } else {
      kept = std::move(value);
    }
    return false;
  }
  Block append(Stage state, const Segment&, Matrix rows) override {
    Matrix& cache = sequence_.states[{layer, state}];
    cache.conservativeResize(cache.rows() + rows.rows(), rows.cols());  // in place, where there is room
    cache.bottomRows(rows.rows()) = rows;
    return cache;
  }

 private:
  const Schema& table_;
  Sequence& sequence_;
  int seq_;
  Sink* sink_;
  bool all_;
  std::map<TensorId, Matrix> kept_;
};

class ReferenceEngine : public Engine {
 public:
  ReferenceEngine(std::shared_ptr<const Reference> model, bool taps, Rounding* rounding, Edits* edits)
      : model_(std::move(model)), table_(model_->schema), taps_(taps), rounding_(rounding), edits_(edits) {}

  EngineInfo info() const override {
    return {"reference", "CPU", FD_ON_CPU, R"({"activations": "f64"})",
            FD_CAN_SEQUENCES | FD_CAN_BATCH | FD_CAN_RESET | FD_CAN_FORK | FD_CAN_SNAPSHOT | FD_CAN_ROLLBACK |
                FD_CAN_GENERATE | FD_CAN_PAD_LEFT | FD_CAN_PAD_RIGHT};
  }

  void apply(const Op& op, Sink& sink) override {
    switch (op.kind) {
      case OpKind::eval:
        for (const Piece& piece : op.pieces) eval(piece, &sink);
        break;
      case OpKind::reset:
        sequences_[op.seq] = {};
        break;
      case OpKind::fork:
        sequences_[op.seq] = sequences_[op.source];
        break;
      case OpKind::save:
        snapshots_[op.source] = sequences_[op.seq];
        break;
      case OpKind::restore:
        sequences_[op.seq] = snapshots_.at(op.source);
        break;
      case OpKind::rollback:
        rollback(op, sink);
        break;
      case OpKind::generate:
        generate(op, sink);
        break;
    }
  }

  void states(int seq, Sink& sink) override {
    for (const auto& [id, value] : sequences_[seq].states)
      sink.tensor(seq, id, view_of(value, table_.at(id)));
  }

 private:
  // Returns the likeliest next token.
  int32_t eval(const Piece& piece, Sink* sink) {
    Sequence& sequence = sequences_[piece.seq];
    // Only an edit can change a cache's older rows.
    const Segment segment{
        .rows = std::ssize(piece.tokens), .position = std::ssize(sequence.tokens), .appends = !edits_};
    SequenceTaps taps(table_, sequence, piece.seq, sink, taps_);
    Rounding exact;
    Pass pass({&segment, 1}, taps, rounding_ ? *rounding_ : exact, edits_);
    Index best = 0;
    with_threads([&] {
      Matrix h = model_->embed(pass, piece.tokens);
      for (taps.layer = 0; taps.layer < table_.layers(); ++taps.layer) h = model_->layer(pass, taps.layer, h);
      taps.layer = kNoLayer;
      model_->head(pass, model_->final_norm(pass, h.bottomRows(1))).row(0).maxCoeff(&best);
    });
    sequence.tokens.insert(sequence.tokens.end(), piece.tokens.begin(), piece.tokens.end());
    return static_cast<int32_t>(best);
  }

  void rollback(const Op& op, Sink& sink) {
    Tokens kept = sequences_[op.seq].tokens;
    if (op.count > std::ssize(kept)) throw std::invalid_argument("rollback past the start of the sequence");
    kept.resize(kept.size() - op.count);
    sequences_[op.seq] = {};
    if (!kept.empty()) eval({op.seq, kept}, nullptr);
    sink.recomputed(0);
  }

  void generate(const Op& op, Sink& sink) {
    sequences_[op.seq] = {};
    sink.did({.kind = OpKind::reset, .seq = op.seq});
    Op pass = Op::eval(op.seq, op.pieces.at(0).tokens);
    for (int made = 0; made < op.count; ++made) {
      pass.name = made == 0 ? "prefill" : "decode";
      const int32_t token = eval(pass.pieces[0], &sink);
      sink.did(pass);
      sink.token(token);
      if (std::ranges::count(op.stop, token) > 0) break;
      pass.pieces[0].tokens = {token};
    }
  }

  std::shared_ptr<const Reference> model_;
  const Schema& table_;
  bool taps_;
  Rounding* rounding_;
  Edits* edits_;
  std::map<int, Sequence> sequences_, snapshots_;
};

}  // namespace

std::unique_ptr<Engine> make_engine(Model model, bool taps, Rounding* rounding, Edits* edits) {
  return std::make_unique<ReferenceEngine>(std::make_shared<Builtin>(std::move(model)), taps, rounding,
                                           edits);
}

Tokens greedy_tokens(const Reference& model, const Tokens& prompt, int count) {
  struct : Sink {
    Tokens tokens;
    void tensor(int, TensorId, const TensorView&) override {}
    void token(int32_t token) override { tokens.push_back(token); }
  } sink;
  const std::shared_ptr<const Reference> borrowed(std::shared_ptr<void>(), &model);
  ReferenceEngine(borrowed, false, nullptr, nullptr)
      .apply({OpKind::generate, 0, 0, count, {{0, prompt}}}, sink);
  return sink.tokens;
}

}  // namespace firstdiff::reference
