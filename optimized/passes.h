#pragma once

#include <optional>
#include <span>
#include <vector>

#include "optimized/plan/builder.h"

namespace firstdiff::gpu {

// Tokens for a slot that already holds `position` of them.
struct Extension {
  int slot = 0;
  int position = 0;
  std::span<const int32_t> tokens;
};

// Runs forward passes and reads their taps. It trusts its arguments.
class Passes {
 public:
  // Uploads the weights and captures the decode graph.
  Passes(const Resources& resources, PlanHook edit_plan);

  // An extension of one token replays the decode graph; all longer ones share one prefill. Returns the greedy
  // next token of each, or kNoToken. A null `sink` gets no activations.
  Tokens run(std::span<const Extension> extensions, Sink* sink);

 private:
  Plan make_plan(Workspace& workspace, PlanKind kind, std::span<const BatchPiece> pieces) const;
  void start_decode(const BatchRow& row, const BatchPiece& piece);
  Workspace& start_prefill(const std::vector<BatchRow>& rows, const std::vector<BatchPiece>& pieces);
  Tokens pass(PlanKind kind, std::span<const Extension> extensions, Sink* sink);
  void send_taps(Workspace& workspace, int index, const BatchPiece& piece, Sink& sink);

  const Resources& resources_;
  PlanHook edit_plan_;
  Workspace decode_space_;
  Plan decode_plan_;
  std::optional<Graph> decode_graph_;       // absent with graphs off
  std::optional<BatchRow> next_row_;        // what the last decode left in its batch on the device, if known
  std::optional<Workspace> prefill_space_;  // as large as the largest prefill so far
  HostBuffer chosen_;
  std::optional<HostBuffer> tap_;  // as large as the largest tap so far
  int64_t tap_bytes_ = 0;
};

}  // namespace firstdiff::gpu
