#include "harness/jobs/waiving.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "harness/diagnose/diagnose.h"
#include "harness/diagnose/suspects.h"

namespace firstdiff {
namespace {

// A layer that lies untapped on the way to the tensor, and that the waiver is not meant for.
std::optional<int> foreign_layer(const Evidence& evidence, const Waiver& waiver,
                                 const Comparison& comparison) {
  const TensorId id = comparison.id;
  if (evidence.history()[comparison.node].kind != Node::eval || (!waiver.layer && !waiver.stage)) return {};
  if (!waiver.layer && id.layer != kNoLayer) return {};
  const int own =
      waiver.stage == Stage::input ? id.layer - 1 : id.layer;  // an input is the work of the layer before
  for (const TensorId source : untapped_sources(evidence, comparison.node, id)) {
    if (evidence.schema.at(source).role == Role::term && source.layer != own) return source.layer;
  }
  return {};
}

// A run's last step may have too few rows to show that a factor is constant, though the earlier ones have
// shown it. A search that failed gives nothing to waive.
std::optional<Cause> cause_to_waive(const Diagnosis& diagnosis) {
  if (diagnosis.cause == Cause::undiagnosed) return std::nullopt;
  return diagnosis.candidates == std::vector{Cause::scale} ? Cause::scale : diagnosis.cause;
}

// Why the size of the error is not what the waiver was written for; empty if it is.
std::string excess(const Waiver& waiver, const Comparison& comparison) {
  if (!std::isfinite(comparison.errors.max_abs))
    return waiver.cause == Cause::non_finite ? ""
                                             : "only one with the cause non_finite covers NaN or infinity";
  const double error = comparison.errors.relative_l2();
  if (!waiver.bound() || error <= *waiver.bound()) return {};
  return fmt::format("the relative error is {:.3g}, and its max_error is {:g}", error, *waiver.bound());
}

}  // namespace

void require_tensors(const std::vector<Waiver>& waivers, const Schema& schema) {
  for (const Waiver& waiver : waivers) {
    if (waiver.stage) stage_called(std::string(name_of(*waiver.stage)), &schema, waiver.origin);
    if (std::ranges::none_of(schema.all(), [&](const StageInfo& stage) { return waiver.covers(stage.id); })) {
      throw InputError(waiver.origin,
                       fmt::format("the model has no tensor that matches \"{}\"; `firstdiff list "
                                   "stages --model MODEL` shows those that it has",
                                   waiver.describe()));
    }
  }
}

Waiving::Waiving(const Evidence& evidence, const std::vector<Waiver>& waivers)
    : evidence_(evidence), waivers_(waivers) {
  require_tensors(waivers, evidence.schema);
}

bool Waiving::excuses(const Comparison& comparison, const std::function<Case()>& make_case) {
  // The further rivals have fitted numbers, so their cause does not settle the error's size. It takes a
  // waiver with a bound to cover one, and until then it counts as unexplained.
  std::map<Effort, std::optional<Cause>> causes;
  const auto cause_with = [&](Effort effort) {
    if (!causes.contains(effort)) causes[effort] = cause_to_waive(diagnose(make_case(), comparison, effort));
    return causes.at(effort);
  };
  for (size_t i = 0; i < waivers_.size(); ++i) {
    const Waiver& waiver = waivers_[i];
    if (!waiver.covers(comparison.id)) continue;
    if (waiver.cause && waiver.cause != cause_with(Effort::usual) &&
        !(waiver.max_error && waiver.cause == cause_with(Effort::full)))
      continue;

    std::string refusal = excess(waiver, comparison);
    // A hypothesis that fits says where the bug is. Without one, it may be anywhere since the last tap.
    const bool located =
        waiver.cause && waiver.cause != Cause::unexplained && waiver.cause != Cause::non_finite;
    if (const auto layer = located ? std::nullopt : foreign_layer(evidence_, waiver, comparison))
      refusal = fmt::format("the error may come from layer {}, whose output is not tapped", *layer);
    if (refusal.empty()) {
      waived_.push_back(
          {comparison.node, comparison.id, static_cast<int>(i), comparison.errors.relative_l2()});
      return true;
    }
    refusals_[{comparison.node, comparison.id}] =
        fmt::format("the waiver for {} does not cover it: {}", waiver.describe(), refusal);
  }
  return false;
}

std::string Waiving::refusal(const Comparison& comparison) const {
  const auto found = refusals_.find({comparison.node, comparison.id});
  return found == refusals_.end() ? std::string() : found->second;
}

}  // namespace firstdiff
