// llama.cpp as an engine, through its C API. docs/llama.cpp.md describes it.
#include <algorithm>

#include "core/error.h"
#include "core/fingerprint.h"
#include "core/formats/checkpoint.h"
#include "core/plugin.h"
#include "harness/adapters/llama/reader.h"

namespace firstdiff::llama {
namespace {

namespace fs = std::filesystem;

class LlamaEngine : public Engine {
 public:
  LlamaEngine(const EngineConfig& config, const Settings& settings, Model model)
      : loaded_(config.model, settings),
        reader_(std::move(model), *loaded_.weights, config, settings),
        session_(*loaded_.weights, config.sequences, config.context, settings, reader_.taps()),
        info_{
            "llama.cpp", loaded_.device, loaded_.kernels, reader_.precision(),
            FD_CAN_SEQUENCES | FD_CAN_BATCH | FD_CAN_RESET | FD_CAN_FORK | FD_CAN_SNAPSHOT | FD_IS_ADAPTER} {
    // A recurrent state gives back only the tokens for which it has kept a snapshot.
    if (recurrent()) info_.max_rollback = session_.rollback_snapshots();
    if (info_.max_rollback != 0) info_.capabilities |= FD_CAN_ROLLBACK;
    info_.conventions = reader_.conventions();
  }

  EngineInfo info() const override { return info_; }

  void apply(const Op& op, Sink& sink) override {
    switch (op.kind) {
      case OpKind::eval:
        return evaluate(op.pieces, sink);
      case OpKind::reset:
        tokens_.erase(op.seq);
        return session_.truncate(op.seq, 0);
      case OpKind::fork:
        tokens_[op.seq] = tokens_[op.source];
        return session_.fork(op.seq, op.source);
      case OpKind::save:
        snapshots_[op.source] = {tokens_[op.seq], save_sequence(session_.context(), op.seq)};
        return;
      case OpKind::restore:
        tokens_[op.seq] = snapshots_.at(op.source).tokens;
        return session_.restore(op.seq, snapshots_.at(op.source).saved);
      case OpKind::rollback:
        return roll_back(op.seq, op.count, sink);
      case OpKind::generate:
        throw AdapterError("llama.cpp's C API has no generation loop");
    }
  }

  void states(int seq, Sink& sink) override { reader_.send_states(session_.context(), seq, sink); }

 private:
  struct Snapshot {
    Tokens tokens;
    std::vector<std::byte> saved;
  };

  bool recurrent() const {
    return std::ranges::any_of(reader_.table().all(), [](const StageInfo& stage) {
      return stage.kind == StageKind::window || stage.kind == StageKind::accumulated;
    });
  }

  // Whether the caches with a window still have all that the token at `position` sees.
  bool windows_reach(int seq, int position) const {
    int first = position;
    for (const StageInfo& stage : reader_.table().all()) {
      if (stage.reach > 0) first = std::min(first, stage.first_seen(position));
    }
    return first == position || session_.oldest(seq) <= first;
  }

  void evaluate(const std::vector<Piece>& pieces, Sink& sink) {
    const std::vector<Evaluated> batch = session_.evaluate(pieces);
    if (Taps* taps = reader_.taps()) taps->send(pieces, batch, sink);
    auto row = batch.begin();
    for (const Piece& piece : pieces) {
      std::ranges::copy(piece.tokens, std::back_inserter(tokens_[piece.seq]));
      std::vector<float> logits;
      for (const auto end = row + std::ssize(piece.tokens); row != end; ++row)
        logits.insert(logits.end(), row->logits.begin(), row->logits.end());
      const Shape shape{std::ssize(piece.tokens), std::ssize(batch[0].logits)};
      sink.tensor(piece.seq, {kNoLayer, Stage::logits},
                  {DType::f32, shape, std::as_bytes(std::span(logits))});
    }
  }

  // llama.cpp rightly declines where a recurrent state has no snapshot, and leaves it to its caller to see
  // that a window has moved on. The caller must then run the tokens that remain again.
  void roll_back(int seq, int count, Sink& sink) {
    Tokens& tokens = tokens_[seq];
    tokens.resize(tokens.size() - count);
    const int length = session_.length(seq) - count;
    if (length == 0 || windows_reach(seq, length)) {
      if (!recurrent()) return session_.truncate(seq, length);
      if (session_.try_truncate(seq, length)) return;
    }
    session_.truncate(seq, 0);
    session_.evaluate({{seq, tokens}});
    if (Taps* taps = reader_.taps()) taps->forget();
    sink.recomputed(0);
  }

  LoadedModel loaded_;
  Reader reader_;
  Session session_;
  EngineInfo info_;
  std::map<int, Tokens> tokens_;  // by sequence
  std::map<int, Snapshot> snapshots_;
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
  return std::make_unique<LlamaEngine>(config, read_settings(config),
                                       load_model_without_fingerprint(given.model));
}

}  // namespace
}  // namespace firstdiff::llama

const fd_plugin* firstdiff_plugin() { return firstdiff::export_plugin(firstdiff::llama::create); }
