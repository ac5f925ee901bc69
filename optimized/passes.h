#pragma once

#include <map>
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
  // Uploads the weights and captures the decode graph of one sequence.
  Passes(const Resources& resources, PlanHook edit_plan);

  // Extensions of one token share a replay of a decode graph, eight at a time; all longer ones share one
  // prefill. Returns the greedy next token of each, or kNoToken. A null `sink` gets no activations.
  Tokens run(std::span<const Extension> extensions, Sink* sink);

 private:
  // The decode step of a fixed number of sequences.
  struct Decoder {
    Decoder(const Passes& passes, std::span<const BatchPiece> pieces);

    Workspace workspace;
    Plan plan;
    std::optional<Graph> graph;       // absent with graphs off
    std::vector<BatchRow> next_rows;  // what the last step left in its batch on the device, as far as known
  };

  Plan make_plan(Workspace& workspace, PlanKind kind, std::span<const BatchPiece> pieces) const;
  Decoder& start_decode(const std::vector<BatchRow>& rows, const std::vector<BatchPiece>& pieces);
  Workspace& start_prefill(const std::vector<BatchRow>& rows, const std::vector<BatchPiece>& pieces);
  Tokens pass(PlanKind kind, std::span<const Extension> extensions, Sink* sink);
  void send_taps(Workspace& workspace, int index, const BatchPiece& piece, Sink& sink);

  const Resources& resources_;
  PlanHook edit_plan_;
  std::map<int, Decoder> decoders_;         // by their rows; each is made when a batch first has so many
  std::optional<Workspace> prefill_space_;  // as large as the largest prefill so far
  HostBuffer chosen_;
  std::optional<HostBuffer> tap_;  // as large as the largest tap so far
  int64_t tap_bytes_ = 0;
};

}  // namespace firstdiff::gpu
