#include "harness/diagnose/subtle.h"

#include <algorithm>

#include "harness/diagnose/search.h"
#include "harness/judge/pooled.h"

namespace firstdiff {
namespace {

constexpr double kLeftLeaning = 0.25;  // an explanation leaves no more of it than this
constexpr double kToldApart = 16;      // in χ²: four standard errors
constexpr double kLooseTerms =
    100;  // what a loose rival's numbers take from χ² by themselves, and as much again
constexpr double kMostScatter = 2.5;   // of a fitted number over the rows, against what their noise allows
constexpr double kSteadyShare = 0.25;  // or against the number itself, since the noise of a row may be shared
constexpr double kRowsAgree = 3;       // standard errors
constexpr size_t kMostCompared = 64;

// Whether each row asks for the same amount of the change.
bool is_steady(const NodeRows& part, const Matrix& change, const Matrix& left) {
  const Matrix pulls = change.cwiseProduct(left).cwiseQuotient(part.variance());
  const double scatter = pulls.rowwise().sum().squaredNorm();
  return scatter <= kMostScatter * pulls.squaredNorm() ||
         scatter <= kSteadyShare * kSteadyShare *
                        change.cwiseAbs2().cwiseQuotient(part.variance()).rowwise().sum().squaredNorm();
}

}  // namespace

std::vector<Explanation> explain_leaning(const Case& c, const Comparison& first, Effort effort) {
  const Replay replayed = replay(c, {.only = first.id.stage});
  const auto leaning = leaning_of(c, replayed.checks.at(0));
  if (!leaning) return {};
  // The steps up to the last that was pooled.
  const auto segments = c.window.segments(c.evidence->history());
  size_t spans = segments.size();
  while (spans > 1 &&
         leaning->direction.middleRows(segments[spans - 1].first, segments[spans - 1].rows).isZero(0))
    --spans;
  const Trial trial(c, first.id, spans);
  const NodeRows& target = trial.target();
  const Matrix direction = leaning->direction.topRows(target.rows),
               weighted = direction.cwiseQuotient(target.variance());

  Survey rivals = trial.rivals(Survey::both);
  keep_affordable(rivals.further, trial, effort);
  std::ranges::move(rivals.further, std::back_inserter(rivals.usual));
  std::vector<Trial::Screened> screened = trial.screen(rivals.usual);
  screened.resize(std::min(screened.size(), kMostCompared));
  std::vector<Explanation> found;
  std::vector<const Rival*> steady;
  std::map<const Rival*, Eigen::ArrayXd> by_row;  // χ²
  for (const Trial::Screened& each : screened) {
    const Rival& rival = *each.rival;
    const Matrix prediction = trial.predict(each), left = target.engine() - prediction;
    if (!(std::abs(weighted.cwiseProduct(left).sum()) <=
          kLeftLeaning * weighted.cwiseProduct(direction).sum()))
      continue;
    Explanation e{.cause = rival.cause,
                  .message = rival.tell ? rival.tell(each.factor) : rival.message,
                  .mean_square = left.cwiseAbs2().cwiseQuotient(target.variance()).mean(),
                  .site = rival.site,
                  .rival = &rival};
    if (rival.loose) e.mean_square *= 1 + kLooseTerms / static_cast<double>(left.size());
    if (rival.fitted && !rival.tell) e.factor = Factor{Factor::constant, each.factor};
    if (e.message.empty()) continue;
    by_row[&rival] = left.cwiseAbs2().cwiseQuotient(target.variance()).rowwise().sum();
    if (is_steady(target, prediction - target.exact(), left)) steady.push_back(&rival);
    found.push_back(std::move(e));
  }
  std::ranges::stable_sort(found, {}, &Explanation::mean_square);
  if (found.empty()) return found;
  const auto count = static_cast<double>((target.exact().array() != 0).count());
  const double bound = found[0].mean_square * (1 + kToldApart / count);
  const Rival* best = found[0].rival;
  std::erase_if(found, [&](const Explanation& e) {
    // The errors within a row may be alike, which χ² does not know. So the rows must agree too.
    const Eigen::ArrayXd worse = by_row.at(e.rival) - by_row.at(best);
    const double scatter = std::sqrt((worse - worse.mean()).square().sum());
    return e.mean_square > bound && (e.rival->loose || worse.sum() > kRowsAgree * scatter);
  });
  if (std::ranges::find_first_of(found, steady, {}, &Explanation::rival) == found.end()) found.clear();
  return found;
}

}  // namespace firstdiff
