#include "optimized/passes.h"

#include <utility>

#include "optimized/kernels/argmax.h"
#include "optimized/plan/forward.h"
#include "optimized/plan/fuse.h"
#include "optimized/plan/lookahead.h"

namespace firstdiff::gpu {

Passes::Passes(const Resources& resources, PlanHook edit_plan)
    : resources_(resources),
      edit_plan_(std::move(edit_plan)),
      decode_space_(resources.stages, resources.config, 1),
      chosen_(resources.config.sequences * sizeof(int32_t)) {
  const BatchPiece one_token{.length = 1};
  decode_plan_ = make_plan(decode_space_, PlanKind::decode, {&one_token, 1});
  if (resources.device.switches().graphs) {
    decode_graph_.emplace(resources.device, [&] { decode_plan_.launch(resources.device); });
  }
}

Plan Passes::make_plan(Workspace& workspace, PlanKind kind, std::span<const BatchPiece> pieces) const {
  Plan plan = plan_forward(resources_, workspace, kind, pieces);
  if (kind == PlanKind::decode) plan.get<Argmax>(kNoLayer, "argmax").next = workspace.row_table();
  if (edit_plan_) edit_plan_(plan);
  if (kind == PlanKind::decode && resources_.device.switches().tuned) {
    link_products(plan, resources_.device);
    fuse_neighbours(plan);
  }
  return plan;
}

Tokens Passes::run(std::span<const Extension> extensions, Sink* sink) {
  std::vector<Extension> longer;
  for (const Extension& each : extensions) {
    if (each.tokens.size() > 1) longer.push_back(each);
  }
  const Tokens after_longer = longer.empty() ? Tokens{} : pass(PlanKind::prefill, longer, sink);

  Tokens chosen;
  auto next = after_longer.begin();
  for (const Extension& each : extensions) {
    chosen.push_back(each.tokens.size() > 1 ? *next++ : pass(PlanKind::decode, {&each, 1}, sink).front());
  }
  return chosen;
}

Tokens Passes::pass(PlanKind kind, std::span<const Extension> extensions, Sink* sink) {
  std::vector<BatchRow> rows;
  std::vector<BatchPiece> pieces;
  for (const Extension& each : extensions) {
    const auto length = static_cast<int>(each.tokens.size());
    pieces.push_back({each.slot, static_cast<int>(rows.size()), length});
    for (int i = 0; i < length; ++i) rows.push_back({each.tokens[i], each.position + i, each.slot, i});
  }

  const bool decoding = kind == PlanKind::decode;
  if (decoding) start_decode(rows.front(), pieces.front());
  Workspace& workspace = decoding ? decode_space_ : start_prefill(rows, pieces);

  // With taps off the host waits once, for the tokens and the logits together.
  resources_.device.start_download(chosen_.data(), workspace.chosen_tokens(),
                                   pieces.size() * sizeof(int32_t));
  for (int i = 0; sink && i < std::ssize(pieces); ++i) send_taps(workspace, i, pieces[i], *sink);
  resources_.device.synchronise();
  const auto* chosen = reinterpret_cast<const int32_t*>(chosen_.data());
  if (decoding && *chosen != kNoToken) next_row_ = {*chosen, rows.front().position + 1, rows.front().slot};
  return {chosen, chosen + pieces.size()};
}

// A step that goes on from the last one's own token, as in generation, uploads nothing.
void Passes::start_decode(const BatchRow& row, const BatchPiece& piece) {
  if (std::exchange(next_row_, std::nullopt) != row) decode_space_.upload({row}, {piece}, resources_.device);
  if (decode_graph_) {
    decode_graph_->replay();
  } else {
    decode_plan_.launch(resources_.device);
  }
}

Workspace& Passes::start_prefill(const std::vector<BatchRow>& rows, const std::vector<BatchPiece>& pieces) {
  if (!prefill_space_ || prefill_space_->rows() < std::ssize(rows)) {
    prefill_space_.emplace(resources_.stages, resources_.config, static_cast<int>(rows.size()));
  }
  prefill_space_->upload(rows, pieces, resources_.device);
  make_plan(*prefill_space_, PlanKind::prefill, pieces).launch(resources_.device);
  return *prefill_space_;
}

void Passes::send_taps(Workspace& workspace, int index, const BatchPiece& piece, Sink& sink) {
  for (const StageInfo& stage : resources_.stages.all()) {
    const Rows tap = stage.is_state() ? Rows{} : workspace.filled_tap(stage);
    if (!tap.data) continue;
    const bool last_only = is_per_piece(stage.id.stage);
    Shape shape = stage.row;
    shape.insert(shape.begin(), last_only ? 1 : piece.length);
    const int64_t bytes = byte_size(tap.type, element_count(shape));
    if (bytes > tap_bytes_) {
      tap_ = HostBuffer(bytes);
      tap_bytes_ = bytes;
    }
    resources_.device.download(tap_->data(), tap.from(last_only ? index : piece.first_row, 0).data, bytes);
    sink.tensor(piece.slot, stage.id, {tap.type, shape, std::span(tap_->data(), bytes)});
  }
}

}  // namespace firstdiff::gpu
