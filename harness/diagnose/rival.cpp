#include "harness/diagnose/rival.h"

#include <fmt/format.h>

namespace firstdiff {

void Rival::edit(Subject subject, const LaneView& lane, double factor) const {
  using namespace reference;
  if (!site || *site == lane.site) apply(subject, lane, factor);
  if (second) second->edit(subject, lane, 1);
  // A traced stage comes twice, and the second time it has the engine's value.
  const Site seen = lane.site.part == kAsRead ? Site(lane.site.stage) : lane.site;
  if (std::ranges::count(watches, seen) == 0) return;
  if (const auto* result = as<Result>(subject)) lane.notes[seen] = result->value;
  if (const auto* read = as<StateRead>(subject)) lane.notes[seen] = read->value;
}

Matrix Rivals::exactly(const Rival& rival) const {
  const Replay replayed = replay(
      of, {.lanes = 0,
           .edit = [&](Site, Rival::Subject subject, const LaneView& lane) { rival.edit(subject, lane, 1); },
           .only = target.check.stage->id.stage,
           .piece = rival.piece});
  const auto check = std::ranges::find(replayed.checks, target.check.node, &Check::node);
  return check->exact.middleRows(target.first, target.rows);
}

std::string describe(Site site) {
  if (site.part == kAsRead) return fmt::format("{}, {},", name_of(site.stage), kAsRead);
  return site.part.empty() ? std::string(name_of(site.stage))
                           : fmt::format("{} (in {})", site.part, name_of(site.stage));
}

void transpose_in_place(std::span<double> values, Index rows, Index columns) {
  Matrix::Map(values.data(), columns, rows) = Matrix(Matrix::Map(values.data(), rows, columns).transpose());
}

Matrix normalised(const LaneView& lane, const reference::Normalisation& norm, const Matrix& x) {
  Untapped none;
  return reference::Pass({}, none, lane.rounding).normalise(lane.site, norm, x);
}

}  // namespace firstdiff
