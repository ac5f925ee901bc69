#include "harness/runner/trace_size.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "harness/scenario/history.h"
#include "harness/trace/hdf5_trace.h"

namespace firstdiff {
namespace {

// A generate step becomes the passes that it would make with no checkpoint and no stop token.
std::vector<Event> expected_events(const Scenario& scenario) {
  std::vector<Event> events;
  for (int step = 0; step < std::ssize(scenario.steps); ++step) {
    const Op& op = scenario.steps[step];
    if (op.kind != OpKind::generate) {
      events.push_back({step, op});
      continue;
    }
    events.push_back({step, {OpKind::reset, op.seq}, true});
    events.push_back({step, Op::eval(op.seq, op.pieces.at(0).tokens), true});
    events.insert(events.end(), op.count - 1, {step, Op::eval(op.seq, {0}), true});
    events.back().inner = false;
  }
  return events;
}

int shared_length(const History& history, int a, int b) {
  while (a != b) {
    int& later = a > b ? a : b;
    later = history[later].parent;
  }
  return history.length(a);
}

struct Tally {
  int64_t events = 0, listed_tokens = 0;
  int64_t pieces = 0, tokens = 0;  // of the steps that are kept
  int64_t saves = 0;               // of one sequence's states
  int64_t changes = 0;             // those at which they differ from its last
  int64_t cache_rows = 0;          // that are new at a save
};

Tally count_rows(const Scenario& scenario, int vocab, const Capture& capture) {
  const std::vector<Event> events = expected_events(scenario);
  History history(vocab);
  std::map<int, int> saved;  // the node at which each sequence in use was last saved
  Tally tally;
  for (const Event& event : events) {
    const Op& op = event.op;
    history.add({0, op});
    saved.try_emplace(op.seq, kEmpty);
    for (const Piece& piece : op.pieces) {
      saved.try_emplace(piece.seq, kEmpty);
      tally.listed_tokens += std::ssize(piece.tokens);
      if (!capture.keeps_step(event.step)) continue;
      ++tally.pieces;
      tally.tokens += std::ssize(piece.tokens);
    }
    if (!capture.states_due(tally.events++, &event == &events.back(), event.step, event.inner)) continue;
    for (auto& [seq, node] : saved) {
      const int head = history.head(seq);
      ++tally.saves;
      tally.changes += head != node ? 1 : 0;
      tally.cache_rows += history.length(head) - shared_length(history, head, std::exchange(node, head));
    }
  }
  return tally;
}

}  // namespace

int64_t trace_bytes(const ModelFacts& model, const Scenario& scenario, const Capture& capture,
                    const Precision& precision) {
  const Tally tally = count_rows(scenario, model.vocab, capture);
  const Arithmetics arithmetics = precision.in(Phase::prefill, model.schema);
  int64_t bytes =
      hdf5_header_bytes(tally.events, tally.listed_tokens) + std::ssize(to_json_text(model.schema));
  for (const StageInfo& stage : model.schema.all()) {
    if (!capture.keeps(stage.id)) continue;
    const bool head = stage.in_head;
    const int64_t rows = stage.kind == StageKind::cache ? tally.cache_rows
                         : stage.is_state()             ? tally.changes * stage.rows
                         : head                         ? tally.pieces
                                                        : tally.tokens;
    const DType type = arithmetics.of(stage.id.stage).type;
    bytes += hdf5_tensor_bytes(stage.is_state() ? tally.saves : tally.pieces, rows,
                               byte_size(type, stage.width()));
  }
  return bytes;
}

std::string size_text(int64_t bytes) {
  constexpr std::array kUnits{"bytes", "kB", "MB", "GB", "TB", "PB", "EB"};
  auto size = static_cast<double>(bytes);
  size_t unit = 0;
  for (; size >= 999.5; ++unit) size /= 1000;
  return fmt::format("{:.3g} {}", size, kUnits.at(unit));
}

void require_room(const std::filesystem::path& folder, int64_t bytes) {
  std::error_code error;
  const std::filesystem::space_info disk = std::filesystem::space(folder, error);
  if (error || disk.capacity == 0 || static_cast<uintmax_t>(bytes) <= disk.available)
    return;  // some do not say
  throw InputError(
      folder, fmt::format("the traces need about {}, but the disk has {} free; use another disk, or "
                          "trace less with --layers, --stages or --states-every, or with --steps or --last",
                          size_text(bytes), size_text(static_cast<int64_t>(disk.available))));
}

}  // namespace firstdiff
