#include "optimized/passes.h"

#include "optimized/plan/forward.h"

namespace firstdiff::gpu {

Passes::Passes(const Resources& resources, PlanHook edit_plan)
    : resources_(resources),
      edit_plan_(std::move(edit_plan)),
      decode_space_(resources.stages, resources.config, 1) {
  const BatchPiece one_token{.length = 1};
  decode_plan_ = make_plan(decode_space_, PlanKind::decode, {&one_token, 1});
  if (resources.device.switches().graphs) {
    decode_graph_.emplace(resources.device, [&] { decode_plan_.launch(resources.device); });
  }
}

Plan Passes::make_plan(Workspace& workspace, PlanKind kind, std::span<const BatchPiece> pieces) const {
  Plan plan = plan_forward(resources_, workspace, kind, pieces);
  if (edit_plan_) edit_plan_(plan);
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
  if (!decoding && (!prefill_space_ || prefill_space_->rows() < std::ssize(rows))) {
    prefill_space_.emplace(resources_.stages, resources_.config, static_cast<int>(rows.size()));
  }
  Workspace& workspace = decoding ? decode_space_ : *prefill_space_;
  const Device& device = resources_.device;
  workspace.upload(rows, pieces, device);
  if (!decoding) {
    make_plan(workspace, kind, pieces).launch(device);
  } else if (decode_graph_) {
    decode_graph_->replay();
  } else {
    decode_plan_.launch(device);
  }

  Tokens chosen(pieces.size());
  device.download(chosen.data(), workspace.chosen_tokens(), chosen.size() * sizeof(int32_t));
  for (int i = 0; sink && i < std::ssize(pieces); ++i) send_taps(workspace, i, pieces[i], *sink);
  return chosen;
}

void Passes::send_taps(Workspace& workspace, int index, const BatchPiece& piece, Sink& sink) const {
  std::vector<std::byte> host;
  for (const StageInfo& stage : resources_.stages.all()) {
    const Rows tap = stage.is_state() ? Rows{} : workspace.tap(stage.id);
    if (!tap.data) continue;
    const bool last_only = is_per_piece(stage.id.stage);
    Shape shape = stage.row;
    shape.insert(shape.begin(), last_only ? 1 : piece.length);
    host.resize(byte_size(tap.type, element_count(shape)));
    resources_.device.download(host.data(), tap.from(last_only ? index : piece.first_row, 0).data,
                               std::ssize(host));
    sink.tensor(piece.slot, stage.id, {tap.type, shape, host});
  }
}

}  // namespace firstdiff::gpu
