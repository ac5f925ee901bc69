#include "harness/diagnose/survey.h"

#include <set>

namespace firstdiff {

std::vector<Rival> survey(const Case& first_span, const Case& whole, const NodeRows& target) {
  using namespace reference;
  Rivals rivals(whole, target);
  const Schema& schema = whole.evidence->schema;
  const TensorId id = target.check.stage->id;
  std::set<std::pair<Site, size_t>> seen;
  std::map<Site, Normalisation> norms;
  std::optional<Rotation> rotation;
  std::vector<Site> results;

  const auto reaches_target = [&](Site site, const Edits::Subject& subject) {
    if (site.stage == id.stage || schema.at({id.layer, site.stage}).is_state()) return true;
    if (whole.evidence->model.is_lazy() && !site.part.empty()) return true;
    if (schema.order({id.layer, site.stage}) > schema.order(id)) return false;
    // The engine's value replaces a traced result, but a head map also steers the state.
    return !site.part.empty() || !whole.tapped.contains(site.stage) ||
           std::holds_alternative<HeadMap*>(subject);
  };
  const auto visit = [&](Site site, Edits::Subject subject, const LaneView&) {
    if (auto* const* found = std::get_if<Rotation*>(&subject)) rotation = **found;
    if (!reaches_target(site, subject) || !seen.emplace(site, subject.index()).second) return;
    std::visit([&](const auto* operation) { propose(rivals, site, *operation); }, subject);
    if (auto* const* norm = std::get_if<Normalisation*>(&subject)) norms[site] = **norm;
    if (auto* const* result = std::get_if<Result*>(&subject)) {
      results.push_back(site);
      if (norms.contains(site)) propose_norm_axes(rivals, site, norms[site], (*result)->input);
    }
  };
  replay(first_span, {.lanes = 0, .edit = visit, .only = id.stage});
  for (Rival& rival : rivals.all) {
    if (rival.fitted && norms.contains(*rival.site)) rival.norm_group = norms[*rival.site].group;
  }
  if (rotation && !rotation->frequencies.empty()) {
    for (const Site site : results) {
      if (rivals.stage(site).role != Role::rotation) propose_stray_rotation(rivals, site, *rotation);
    }
  }
  return std::move(rivals.all);
}

}  // namespace firstdiff
