#include "optimized/passes.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "optimized/kernels/argmax.h"
#include "optimized/kernels/few_rows.h"
#include "optimized/plan/forward.h"
#include "optimized/plan/fuse.h"
#include "optimized/plan/lookahead.h"

namespace firstdiff::gpu {

Passes::Passes(const Resources& resources, PlanHook edit_plan)
    : resources_(resources),
      edit_plan_(std::move(edit_plan)),
      chosen_(resources.config.sequences * sizeof(int32_t)) {
  const BatchPiece one_token{.length = 1};
  decoders_.try_emplace(1, *this, std::span(&one_token, 1));
}

Passes::Decoder::Decoder(const Passes& passes, std::span<const BatchPiece> pieces)
    : workspace(passes.resources_.stages, passes.resources_.config, static_cast<int>(pieces.size())),
      plan(passes.make_plan(workspace, PlanKind::decode, pieces)) {
  const Device& device = passes.resources_.device;
  if (device.switches().graphs) graph.emplace(device, [&] { plan.launch(device); });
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
  std::vector<Extension> longer, single;
  for (const Extension& each : extensions) (each.tokens.size() > 1 ? longer : single).push_back(each);
  const Tokens after_longer = longer.empty() ? Tokens{} : pass(PlanKind::prefill, longer, sink);
  Tokens after_single;
  for (std::span<const Extension> rest = single; !rest.empty();) {
    const size_t count = std::min<size_t>(rest.size(), kFewRows);
    std::ranges::copy(pass(PlanKind::decode, rest.first(count), sink), std::back_inserter(after_single));
    rest = rest.subspan(count);
  }

  Tokens chosen;
  auto of_longer = after_longer.begin(), of_single = after_single.cbegin();
  for (const Extension& each : extensions)
    chosen.push_back(each.tokens.size() > 1 ? *of_longer++ : *of_single++);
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

  Decoder* decoder = kind == PlanKind::decode ? &start_decode(rows, pieces) : nullptr;
  Workspace& workspace = decoder ? decoder->workspace : start_prefill(rows, pieces);

  // With taps off the host waits once, for the tokens and the logits together.
  resources_.device.start_download(chosen_.data(), workspace.chosen_tokens(),
                                   pieces.size() * sizeof(int32_t));
  for (int i = 0; sink && i < std::ssize(pieces); ++i) send_taps(workspace, i, pieces[i], *sink);
  resources_.device.synchronise();
  const auto* chosen = reinterpret_cast<const int32_t*>(chosen_.data());
  for (int i = 0; decoder && i < std::ssize(rows) && chosen[i] != kNoToken; ++i)
    decoder->next_rows.push_back({chosen[i], rows[i].position + 1, rows[i].slot});
  return {chosen, chosen + pieces.size()};
}

// A step that goes on from the last one's own tokens, as in generation, uploads nothing.
Passes::Decoder& Passes::start_decode(const std::vector<BatchRow>& rows,
                                      const std::vector<BatchPiece>& pieces) {
  Decoder& decoder = decoders_.try_emplace(static_cast<int>(rows.size()), *this, pieces).first->second;
  if (std::exchange(decoder.next_rows, {}) != rows) decoder.workspace.upload(rows, pieces, resources_.device);
  if (decoder.graph) {
    decoder.graph->replay();
  } else {
    decoder.plan.launch(resources_.device);
  }
  return decoder;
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
