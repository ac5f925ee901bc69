// llama.cpp as an engine, through its C API. docs/llama.cpp.md describes it.
#include <algorithm>

#include "core/error.h"
#include "core/formats/checkpoint.h"
#include "core/plugin.h"
#include "harness/adapters/llama/arithmetic.h"
#include "harness/adapters/llama/saved_state.h"
#include "harness/adapters/llama/session.h"

namespace firstdiff::llama {
namespace {

namespace fs = std::filesystem;

class LlamaEngine : public Engine {
 public:
  LlamaEngine(const EngineConfig& config, const Settings& settings, Model model)
      : model_(std::move(model)),
        table_(model_),
        taps_(config.taps ? std::make_unique<Taps>(model_, table_) : nullptr),
        session_(config, settings, taps_.get()),
        info_{"llama.cpp", session_.device(), settings.gpu_layers > 0 ? FD_ON_GPU : FD_ON_CPU,
              declare_arithmetic(model_, settings),
              FD_CAN_SEQUENCES | FD_CAN_BATCH | FD_CAN_RESET | FD_CAN_FORK | FD_CAN_SNAPSHOT} {
    // A recurrent state gives back only the tokens for which it has kept a snapshot.
    if (layers_of<Attention>() < std::ssize(model_.layers))
      info_.max_rollback = session_.rollback_snapshots();
    if (info_.max_rollback != 0) info_.capabilities |= FD_CAN_ROLLBACK;
    if (layers_of<GatedDeltaNet>() > 0) info_.conventions.emplace_back("l2-norm-floor");
    if (layers_of<Mamba2>() > 0) info_.conventions.emplace_back("mamba-norm-per-group");
    if (layers_of<Rwkv7>() > 0) info_.conventions.emplace_back("rwkv7-decay-six-digits");
  }

  EngineInfo info() const override { return info_; }

  void apply(const Op& op, Sink& sink) override {
    switch (op.kind) {
      case OpKind::eval:
        return evaluate(op.pieces, sink);
      case OpKind::reset:
        return session_.truncate(op.seq, 0);
      case OpKind::fork:
        return session_.fork(op.seq, op.source);
      case OpKind::save:
        snapshots_[op.source] = session_.save(op.seq);
        return;
      case OpKind::restore:
        return session_.restore(op.seq, snapshots_.at(op.source));
      case OpKind::rollback:
        return session_.truncate(op.seq, session_.length(op.seq) - op.count);
      case OpKind::generate:
        throw std::runtime_error("llama.cpp's C API has no generation loop");
    }
  }

  void states(int seq, Sink& sink) override {
    for (const auto& [id, state] :
         read_saved_state(session_.save(seq), model_, table_, session_.planar_positions()))
      sink.tensor(seq, id, state.view());
  }

 private:
  template <class Kind>
  int64_t layers_of() const {
    return std::ranges::count_if(model_.layers,
                                 [](const Layer& l) { return std::holds_alternative<Kind>(l.mixer); });
  }

  void evaluate(const std::vector<Piece>& pieces, Sink& sink) {
    const std::vector<Evaluated> batch = session_.evaluate(pieces);
    if (taps_) taps_->send(pieces, batch, sink);
    auto row = batch.begin();
    for (const Piece& piece : pieces) {
      std::vector<float> logits;
      for (const auto end = row + std::ssize(piece.tokens); row != end; ++row)
        logits.insert(logits.end(), row->logits.begin(), row->logits.end());
      const Shape shape{std::ssize(piece.tokens), std::ssize(batch[0].logits)};
      sink.tensor(piece.seq, {kNoLayer, Stage::logits},
                  {DType::f32, shape, std::as_bytes(std::span(logits))});
    }
  }

  Model model_;
  StageTable table_;
  std::unique_ptr<Taps> taps_;
  Session session_;
  EngineInfo info_;
  std::map<int, std::vector<std::byte>> snapshots_;
};

// llama.cpp takes neither a folder nor a later part of a split model.
fs::path gguf_file(const fs::path& model) {
  if (!fs::exists(model / "config.json")) return find_gguf(model);
  throw InputError(
      "llama.cpp takes a GGUF file, not a Hugging Face folder or a preset of one; its convert_hf_to_gguf.py "
      "makes one");
}

std::unique_ptr<Engine> create(const EngineConfig& given) {
  if (!given.fault.empty()) throw InputError("llama.cpp has no faults to plant");
  EngineConfig config = given;
  config.model = gguf_file(given.model);
  return std::make_unique<LlamaEngine>(config, read_settings(config), load_model(given.model));
}

}  // namespace
}  // namespace firstdiff::llama

const fd_plugin* firstdiff_plugin() { return firstdiff::export_plugin(firstdiff::llama::create); }
