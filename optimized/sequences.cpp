#include "optimized/sequences.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace firstdiff::gpu {
namespace {

constexpr size_t kAnchorsPerSequence = 2;

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw std::invalid_argument(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace

Sequences::Sequences(const Resources& resources, const PlanHook& edit_plan)
    : resources_(resources),
      state_(resources.state),
      edit_plan_(edit_plan),
      passes_(resources, edit_plan),
      sequences_(resources.config.sequences) {}

void Sequences::require_sequence(const char* op, int seq) const {
  if (seq < 0 || seq >= std::ssize(sequences_)) {
    refuse("{}: no sequence {}; this engine has sequences 0 to {}", op, seq, sequences_.size() - 1);
  }
}

void Sequences::require_fit(const char* op, int seq, const Tokens& tokens, int64_t others) const {
  require_sequence(op, seq);
  if (tokens.empty()) refuse("{}: no tokens for sequence {}", op, seq);
  for (const int32_t token : tokens) {
    if (token < 0 || token >= resources_.model.vocab) {
      refuse("{}: token {} is outside the vocabulary of {}", op, token, resources_.model.vocab);
    }
  }
  if (const int64_t length = others + std::ssize(tokens); length > resources_.config.context) {
    refuse("{}: sequence {} would grow to {} tokens, past the context of {}", op, seq, length,
           resources_.config.context);
  }
}

void Sequences::copy(PlanKind kind, const StateStore::Place& to, const StateStore::Place& from,
                     int length) const {
  Plan plan = state_.copy(kind, to, from, length);
  if (edit_plan_) edit_plan_(plan);
  plan.launch(resources_.device);
  resources_.device.synchronise();
}

void Sequences::set_anchor(int seq) {
  Sequence& sequence = sequences_[seq];
  std::vector<Anchor>& anchors = sequence.anchors;
  const int latest = anchors.empty() ? 0 : anchors.back().position;
  if (state_.only_caches() || sequence.length() == latest) return;

  Anchor anchor{sequence.length()};
  if (anchors.size() == kAnchorsPerSequence) {
    anchor.state = std::move(anchors.front().state);
    anchors.erase(anchors.begin());
  } else {
    anchor.state = state_.allocate(0);
  }
  copy(PlanKind::anchor, anchor.state.place, state_.slot(seq), 0);
  anchors.push_back(std::move(anchor));
}

Tokens Sequences::eval(const std::vector<Piece>& pieces, Sink& sink) {
  if (pieces.empty()) refuse("eval: the batch has no pieces");
  std::set<int> seen;
  std::vector<Extension> extensions;
  for (const Piece& piece : pieces) {
    require_sequence("eval", piece.seq);
    if (!seen.insert(piece.seq).second) refuse("eval: sequence {} is in the batch twice", piece.seq);
    const int position = sequences_[piece.seq].length();
    require_fit("eval", piece.seq, piece.tokens, position);
    extensions.push_back({piece.seq, position, piece.tokens});
  }

  for (const Piece& piece : pieces) {
    if (piece.tokens.size() > 1) set_anchor(piece.seq);
  }
  Tokens chosen = passes_.run(extensions, &sink);
  for (const Piece& piece : pieces) {
    Sequence& sequence = sequences_[piece.seq];
    sequence.history.insert(sequence.history.end(), piece.tokens.begin(), piece.tokens.end());
    sequence.reached = std::max(sequence.reached, sequence.length());
  }
  return chosen;
}

// Cache rows past a sequence's length are never read, so they are left as they are.
void Sequences::reset(int seq) {
  require_sequence("reset", seq);
  copy(PlanKind::reset, state_.slot(seq), state_.zeros(), 0);
  sequences_[seq] = {};
}

void Sequences::fork(int seq, int source) {
  require_sequence("fork", seq);
  require_sequence("fork", source);
  if (seq == source) return;
  copy(PlanKind::fork, state_.slot(seq), state_.slot(source), sequences_[source].length());
  sequences_[seq] = {sequences_[source].history, sequences_[source].reached};
}

void Sequences::save(int seq, Snapshots& snapshots, int number) {
  require_sequence("save", seq);
  snapshots.erase(number);
  const Sequence& sequence = sequences_[seq];
  Snapshot snapshot{sequence.history, state_.allocate(sequence.length()), sequence.reached};
  copy(PlanKind::save, snapshot.state.place, state_.slot(seq), sequence.length());
  snapshots.emplace(number, std::move(snapshot));
}

void Sequences::restore(int seq, const Snapshots& snapshots, int number) {
  require_sequence("restore", seq);
  const auto found = snapshots.find(number);
  if (found == snapshots.end()) refuse("restore: snapshot {} was never saved", number);
  const Snapshot& snapshot = found->second;
  copy(PlanKind::restore, state_.slot(seq), snapshot.state.place, static_cast<int>(snapshot.history.size()));
  sequences_[seq] = {snapshot.history, snapshot.reached};
}

void Sequences::rollback(int seq, int count, Sink& sink) {
  require_sequence("rollback", seq);
  Sequence& sequence = sequences_[seq];
  if (count < 0 || count > sequence.length()) {
    refuse("rollback: cannot remove {} tokens from sequence {}, which has {}", count, seq, sequence.length());
  }
  const int length = sequence.length() - count;
  sequence.history.resize(length);
  if (count == 0 || (state_.only_caches() && state_.rings_serve(length, sequence.reached))) return;

  std::vector<Anchor>& anchors = sequence.anchors;
  while (!anchors.empty() && anchors.back().position > length) anchors.pop_back();
  if (!anchors.empty() && !state_.rings_serve(anchors.back().position, sequence.reached)) anchors.clear();
  if (anchors.empty()) sequence.reached = length;
  const int position = anchors.empty() ? 0 : anchors.back().position;
  copy(PlanKind::rollback, state_.slot(seq), anchors.empty() ? state_.zeros() : anchors.back().state.place,
       0);
  if (position < length) {
    const Extension again{seq, position, std::span(sequence.history).subspan(position)};
    passes_.run({&again, 1}, nullptr);
  }
  sink.recomputed(position);
}

void Sequences::send_states(int seq, Sink& sink) const {
  require_sequence("states", seq);
  state_.send(seq, sequences_[seq].length(), sink);
}

}  // namespace firstdiff::gpu
