#include "harness/diagnose/trial.h"

#include <algorithm>
#include <cmath>

#include "core/interrupt.h"
#include "harness/diagnose/stretch.h"
#include "harness/judge/quantiser.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

constexpr double kScreenShare =
    0.5;                            // a rival is worth its noisy lanes if it leaves less of the squared error
constexpr size_t kConfirmEach = 4;  // the best rivals of each cause get them,
constexpr size_t kConfirmFitted =
    8;  // and more factors, since one fits anywhere along a chain of linear steps
constexpr double kLeftShare = 0.25;       // an explanation leaves no more of the squared error than this,
constexpr double kMaxMeanSquare = 2;      // and what it leaves looks like noise, where mean z² is 1 or less
constexpr double kSettledMeanSquare = 1;  // if it is this even without the lanes to come, those are skipped
// By the first four lanes or more. The others would have to show fifty times their variance.
constexpr double kHopelessMeanSquare = 100;
constexpr double kStrongShare = 0.02;   // a fit that leaves less than this is no accident
constexpr size_t kScreenedAtOnce = 32;  // an interrupt is seen between batches
constexpr int kFitSteps = 8;
// A factor below this, or above its inverse, must be pinned down by the data. Otherwise the scaled value, or
// all that is added to it, is simply missing.
constexpr double kUsualFactor = 0.02;
constexpr double kLeastFactor = 1e-3;

constexpr double kHopelessShare = 0.9;  // a searched fit that leaves more after a step is given up
constexpr double kLooseShare = 1e-3;    // a loose rival is a rough copy, and need only come this near

std::map<StateKey, Matrix> exact_values(const Case&, const Replay& replayed) {
  std::map<StateKey, Matrix> values;
  for (const Check& check : replayed.checks) values[{check.node, check.stage->id.stage}] = check.exact;
  return values;
}

double nudge_for(double factor) { return 1e-5 * std::max(std::abs(factor), kUsualFactor); }

std::map<StateKey, Comparison> scores(const Case& c, const Replay& replayed) {
  std::map<StateKey, Comparison> found;
  for (const NodeRows& part : split_by_node(c, replayed))
    found[{part.node, part.check.stage->id.stage}] = compare_noise(c, part);
  return found;
}

}  // namespace

Case first_spans_of(Case c, size_t spans) {
  c.window.spans.resize(spans);
  c.inputs.resize(spans);
  for (auto& [stage, value] : c.tapped) value.conservativeResize(c.window.rows(), Eigen::NoChange);
  return c;
}

Trial::Trial(const Case& whole, TensorId id, const Stretch* stretch, size_t pooled)
    : whole_(whole),
      stage_(id.stage),
      stretch_(stretch),
      is_pooled_(pooled > 0),
      first_(first_spans_of(whole, std::max<size_t>(pooled, 1))),
      base_(replay(first_, {.only = stage_})),
      target_(part_of(first_, base_)) {
  // A rival's noise is not the right formula's, so no element is trusted far beyond its neighbours. A mistake
  // that is within noise does not change the noise.
  weights_ = (target_.variance().array() + (is_pooled_ ? 0 : target_.variance().mean())).inverse();
}

NodeRows Trial::part_of(const Case& c, const Replay& replayed) const {
  for (NodeRows part : split_by_node(c, replayed)) {
    if (part.node != c.window.spans[0].node || part.check.stage->id.stage != stage_) continue;
    if (is_pooled_) part.rows = c.window.rows();
    return part;
  }
  throw std::logic_error("the diverging tensor is not in its own case");
}

// `use` gets the case and its replay, which points into it.
template <class Use>
auto Trial::under(const Case& c, const Rival& rival, double factor, ReplayOptions options, Use use) const {
  options.edit = [&](Site, Rival::Subject subject, const LaneView& lane) {
    rival.edit(subject, lane, factor);
  };
  if (rival.site) options.edited = rival.site->stage;
  if (rival.second) options.edited = stage_;
  options.piece = rival.piece;
  std::optional<Case> other;
  if (rival.declare || stretch_) other.emplace(c);
  for (size_t i = 0; rival.declare && i < other->arithmetics.size(); ++i) {
    if (!rival.site || i == other->arithmetics.index_of(rival.site->stage))
      rival.declare(other->arithmetics[i]);
  }
  if (stretch_) {
    other->inputs[0] = stretch_->output(rival, factor, options.lanes);
    if (!stretch_->applies(rival, c.window)) options.edit = nullptr;
  }
  Replay replayed = replay(other ? *other : c, options);
  for (Check& check : replayed.checks) {
    if (!rival.extent || check.stage != target_.check.stage) continue;
    const auto confine = [&](Matrix& all, const auto& right) {
      auto own = all.middleRows(target_.first, target_.rows);
      own = rival.extent->select(own, right);
    };
    confine(check.exact, target_.exact());
    if (options.lanes > 0) confine(check.variance, target_.variance());
  }
  return use(other ? *other : c, replayed);
}

const Trial::Plain& Trial::plain() const {
  if (!plain_) {
    Replay replayed = replay(whole_);
    plain_ = {scores(whole_, replayed), std::move(replayed.near_ties)};
  }
  return *plain_;
}

std::optional<bool> Trial::diverges_in(int node) const {
  const auto found = plain().scores.find({node, stage_});
  return found == plain().scores.end() ? std::nullopt : std::optional(found->second.diverged());
}

std::vector<Matrix> Trial::elementwise_inputs() const {
  std::vector<Matrix> inputs;
  const StageInfo& stage = *target_.check.stage;
  for (const TensorId id : stage.inputs) {
    const auto input = first_.tapped.find(id.stage);
    if (!stage.is_state() && id.layer == stage.id.layer && input != first_.tapped.end() &&
        input->second.cols() == stage.width())
      inputs.push_back(input->second);
  }
  return inputs;
}

Matrix Trial::predict(const Rival& rival, double factor, const NearTies& near_ties) const {
  ReplayOptions options{.lanes = 0, .only = stage_, .near_ties = &near_ties};
  if (products_) options.multiply = std::bind_front(&KnownProducts::recall, &*products_);
  return under(first_, rival, factor, std::move(options),
               [&](const Case& c, const Replay& replayed) { return Matrix(part_of(c, replayed).exact()); });
}

double Trial::misfit(const Matrix& prediction) const {
  const Matrix left = (target_.engine() - prediction).cwiseAbs2(),
               error = (target_.engine() - target_.exact()).cwiseAbs2();
  return std::min(
      left.cwiseProduct(weights_).sum() / error.cwiseProduct(weights_).sum(),
      left.cwiseQuotient(target_.variance()).sum() / error.cwiseQuotient(target_.variance()).sum());
}

// Gauss-Newton. Returns the factor, which is NaN if there is none, and the tensor under it.
std::pair<double, Matrix> Trial::fit(const Rival& rival, const NearTies& near_ties) const {
  const auto predicted = [&](double factor) { return predict(rival, factor, near_ties); };
  const auto cost = [&](const Matrix& p) {
    return (target_.engine() - p).cwiseAbs2().cwiseProduct(weights_).sum();
  };
  double factor = rival.starts.empty() ? 1 : NAN;
  Matrix prediction = target_.exact();
  for (const double start : rival.starts) {
    Matrix next = predicted(start);
    if (!next.allFinite() || (!std::isnan(factor) && cost(next) >= cost(prediction))) continue;
    factor = start;
    prediction = std::move(next);
  }
  if (std::isnan(factor)) return {NAN, {}};
  for (int step = 0; step < kFitSteps; ++step) {
    const double nudge = nudge_for(factor);
    const Matrix slope = (predicted(factor + nudge) - prediction) / nudge;
    const Matrix weighted = slope.cwiseProduct(weights_);
    double change =
        weighted.cwiseProduct(target_.engine() - prediction).sum() / weighted.cwiseProduct(slope).sum();
    if (!std::isfinite(change)) return {NAN, {}};
    Matrix next = predicted(factor + change);
    for (int halving = 0; halving < 4 && !(cost(next) <= cost(prediction)); ++halving)
      next = predicted(factor + (change /= 2));
    const bool settled = !(cost(next) < (is_pooled_ ? 0.999 : 0.95) * cost(prediction));
    factor += change;
    prediction = std::move(next);
    if (settled || (!is_pooled_ && !rival.starts.empty() && misfit(prediction) > kHopelessShare)) break;
  }
  return {factor, std::move(prediction)};
}

std::optional<Trial::Screened> Trial::screen(const Rival& rival, const NearTies& near_ties) const {
  const auto [factor, prediction] =
      rival.fitted ? fit(rival, near_ties) : std::pair(1.0, predict(rival, 1, near_ties));
  if (std::isnan(factor)) return std::nullopt;
  const double left = misfit(prediction);
  if (!(left < 1)) return std::nullopt;
  if (rival.starts.empty()) {
    const bool is_extreme = std::abs(factor) < kUsualFactor || std::abs(factor) > 1 / kUsualFactor;
    if (std::abs(factor) < kLeastFactor) return std::nullopt;
    if (is_extreme && !(misfit(predict(rival, 2 * factor, near_ties)) > 4 * left)) return std::nullopt;
  }
  if (left < kScreenShare && target_.check.reach.size() > 0 && !foretells(rival, factor, near_ties))
    return std::nullopt;
  return Screened{&rival, factor, left};
}

// A quantised cache may be off by its quantiser's reach. A rival whose rows are quantised already would get
// that allowance a second time, and explain any small error. So it must also come nearer to the cache's very
// values.
bool Trial::foretells(const Rival& rival, double factor, const NearTies& near_ties) const {
  const auto distance = [&](const Case& c, const NodeRows& part) {
    const Matrix rows = part.check.unquantised.middleRows(part.first, part.rows);
    const Matrix levelled = quantised(c.arithmetics.of(stage_).cache.value(), rows);
    return (part.engine() - rows)
        .rowwise()
        .squaredNorm()
        .cwiseMin((part.engine() - levelled).rowwise().squaredNorm())
        .sum();
  };
  const double left =
      under(first_, rival, factor, {.lanes = 0, .only = stage_, .near_ties = &near_ties},
            [&](const Case& c, const Replay& replayed) { return distance(c, part_of(c, replayed)); });
  return left <= kLeftShare * distance(first_, target_);
}

// A factor is fitted to one step, where it may absorb any small error. A constant fits the later steps too:
// it mends those that diverge and, unless the fit is beyond doubt, makes no step of the same phase worse.
bool Trial::holds_later(const Scores& after, bool strong) const {
  return std::ranges::none_of(plain().scores, [&](const auto& each) {
    const auto& [key, was] = each;
    if (key.second != stage_) return false;
    const Comparison& now = after.at(key);
    const bool alike = whole_.evidence->phase(key.first) == whole_.evidence->phase(target_.node);
    return (was.diverged() && now.diverged()) ||
           (!strong && alike && now.mean_square > 2 * was.mean_square + 0.5);
  });
}

// A row's own factor is an average over its elements, so it is known far better than any one of them. A
// factor that wanders from row to row can therefore pass the tests of single elements, and still show plainly
// here.
Factor Trial::factor_by_row(const Screened& screened) const {
  const Rival& rival = *screened.rival;
  const Case& rows = rival.extent ? first_ : whole_;
  const Scores& before = plain().scores;
  const NearTies& near_ties = rival.extent ? base_.near_ties : plain().near_ties;
  const double factor = screened.factor, nudge = nudge_for(factor);
  const ReplayOptions exactly{.lanes = 0, .only = stage_, .near_ties = &near_ties};
  auto slopes = under(rows, rival, factor + nudge, exactly, exact_values);
  for (const auto& [key, value] : under(rows, rival, factor, exactly, exact_values))
    slopes.at(key) = (slopes.at(key) - value) / nudge;

  // The lanes give each output of a product noise of its own, so they lack what a row's outputs share.
  const Eigen::VectorXd& of_rows = target_.check.factor_variance;
  const double shared = of_rows.size() > 0 ? factor * factor * of_rows.mean() : 0;
  std::vector<double> factors, weights;  // by row; a weight is one over the factor's variance in the lanes
  const auto add_rows = [&](const Check& check) {
    for (const NodeRows& part : split_by_node(rows, check)) {
      if (part.node != target_.node && !before.at({part.node, stage_}).diverged()) continue;
      for (Index t = 0; t < part.rows; ++t) {
        const auto slope = slopes.at({check.node, stage_}).row(part.first + t);
        const double size = slope.squaredNorm(), variance = check.projected_variance[part.first + t];
        if (!(size > 0 && variance > 0)) continue;
        factors.push_back(factor + slope.dot(part.engine().row(t) - part.exact().row(t)) / size);
        weights.push_back(1 / (variance / (size * size) + shared));
      }
    }
  };
  // For a constant, this is χ² with one degree of freedom fewer than the rows.
  const auto scatter = [&] {
    const auto f = Eigen::ArrayXd::Map(factors.data(), std::ssize(factors));
    const auto w = Eigen::ArrayXd::Map(weights.data(), std::ssize(weights));
    return (w * (f - (w * f).sum() / w.sum()).square()).sum();
  };
  const auto bound = [&] { return 2 * static_cast<double>(factors.size() - 1) + 20; };
  ReplayOptions noisily{.only = stage_, .directions = &slopes};
  // More lanes can only lessen the scatter.
  if (rival.norm_group == 0 && !rival.extent && !target_.check.stage->is_state()) {
    noisily.enough = [&](const Check& check) {
      add_rows(check);
      const bool is_constant = factors.size() < 2 || scatter() <= bound();
      factors = weights = {};
      return is_constant;
    };
  }
  under(rows, rival, factor, std::move(noisily),
        [&](const Case&, const Replay& replayed) { std::ranges::for_each(replayed.checks, add_rows); });
  if (factors.size() < 2) return {rival.norm_group > 0 ? Factor::unproven : Factor::constant, factor};

  const auto [least, most] = std::ranges::minmax(factors);
  Factor found{scatter() > bound() ? Factor::varies : Factor::constant, factor, least, most};
  const double weight = Eigen::ArrayXd::Map(weights.data(), std::ssize(weights)).mean();
  const auto freedom = static_cast<double>(factors.size() - 1);
  // What a sum of n squares lacks varies from row to row by at least √(2/n) of itself.
  if (found.kind == Factor::constant && rival.norm_group > 0 &&
      2 * std::pow(factor - 1, 2) / static_cast<double>(rival.norm_group) * weight * freedom < bound())
    found.kind = Factor::unproven;
  return found;
}

// Unless `all` are wanted, the lanes stop once those pass that a rival's merit is counted on: the ones that
// diverged, and the target's step.
Trial::Scores Trial::scores_under(const Screened& screened, bool all) const {
  const Scores& before = plain().scores;
  ReplayOptions options;
  if (!all) {
    options.enough = [&](const Check& check) {
      return std::ranges::all_of(split_by_node(whole_, check), [&](const NodeRows& part) {
        const bool counts =
            part.node == target_.node || before.at({part.node, check.stage->id.stage}).diverged();
        return !counts || !compare_noise(whole_, part).diverged();
      });
    };
  }
  return under(whole_, *screened.rival, screened.factor, std::move(options), scores);
}

std::optional<Explanation> Trial::confirm(const Screened& screened) const {
  const Rival& rival = *screened.rival;
  Explanation found{.cause = rival.cause,
                    .message = rival.message,
                    .site = rival.site,
                    .misfit = screened.misfit,
                    .is_fitted = rival.fitted,
                    .is_loose = rival.loose,
                    .rival = &rival};
  if (rival.tell) found.message = rival.tell(screened.factor);
  if (rival.tell && found.message.empty()) return std::nullopt;
  double left_share = 1;
  ReplayOptions noisily{.lanes = 2 * kLanes, .only = stage_};
  int lanes = 0;  // that have run: they go two at a time, and an activation is one check
  if (!rival.extent) {
    noisily.enough = [&](const Check& check) {
      const bool may_give_up = !rival.loose && !check.stage->is_state() && (lanes += 2) >= 4;
      return std::ranges::all_of(split_by_node(first_, check), [&](const NodeRows& part) {
        const Comparison result = compare_noise(first_, part);
        if (may_give_up && result.mean_square * lanes / (2 * kLanes) > kHopelessMeanSquare) return true;
        return !result.diverged() && result.mean_square <= kSettledMeanSquare;
      });
    };
  }
  const bool explains =
      under(first_, rival, screened.factor, std::move(noisily), [&](const Case& c, const Replay& replayed) {
        const NodeRows part = part_of(c, replayed);
        const Comparison result = compare_noise(c, part);
        found.mean_square = result.mean_square;
        // By the rival's own noise: it must remove the error, not merely widen the allowance.
        left_share = result.mean_square /
                     (part.engine() - target_.exact()).cwiseAbs2().cwiseQuotient(part.variance()).mean();
        return !result.diverged() && result.mean_square <= kMaxMeanSquare && left_share <= kLeftShare;
      });
  if (!explains && !(rival.loose && !rival.exact && screened.misfit < kLooseShare)) return std::nullopt;

  // Any small change to a function looks much like a factor on its argument.
  if (rival.is_argument && left_share > kStrongShare) return std::nullopt;

  if (!rival.extent) {
    // Pads differ from step to step, and must account for all that have the mistake.
    const bool must_hold = rival.fitted || rival.cause == Cause::padding, strong = left_share < kStrongShare;
    const Scores after = scores_under(screened, must_hold && !strong);
    if (must_hold && !holds_later(after, strong)) return std::nullopt;
    for (const auto& [key, was] : plain().scores) {
      const bool diverges = after.at(key).diverged();
      if (was.diverged() && !diverges) ++found.merit;
      if (!was.diverged() && diverges && key.first == target_.node) --found.merit;
    }
  }
  if (rival.fitted && !rival.tell) found.factor = factor_by_row(screened);
  return found;
}

// The replay takes a traced choice, so a wrong one leaves no error to remove. A rival explains it if the
// choice is right under that rival, in every step.
std::vector<Explanation> Trial::explanations_of_choice(bool further) const {
  const Stage scores_stage = target_.check.stage->inputs.at(0).stage;
  const auto all_pass = [](const Case& c, const Replay& replayed) {
    return std::ranges::none_of(split_by_node(c, replayed), [&](const NodeRows& part) {
      return !part.check.wrong_choices.empty() || compare_noise(c, part).diverged();
    });
  };
  const auto passes = [&](const Case& c, const Rival& rival) {
    return under(c, rival, 1, {.only = stage_}, all_pass);
  };
  std::vector<Explanation> found;
  const Survey all = rivals(further ? Survey::only_further : Survey::only_usual);
  for (const Rival& rival : further ? all.further : all.usual) {
    poll_interrupt();
    const bool chooses = rival.site && (rival.site->stage == stage_ || rival.site->stage == scores_stage);
    if (chooses && !rival.fitted && passes(first_, rival) && passes(whole_, rival))
      found.push_back({.cause = rival.cause, .message = rival.message, .site = rival.site});
  }
  return found;
}

std::vector<Trial::Screened> Trial::screen(std::span<const Rival> rivals) const {
  std::vector<const Rival*> each(rivals.size());
  std::ranges::transform(rivals, each.begin(), [](const Rival& rival) { return &rival; });
  return screen(each);
}

std::vector<Trial::Screened> Trial::screen(std::span<const Rival* const> rivals) const {
  // Fitting a traced model's choices takes several replays, so a rival is first tried with those that fit
  // now.
  const NearTies as_they_are{base_.near_ties.of_router, {}, base_.near_ties.swaps};
  // A traced model's weights may be made for one replay, and another's may then lie at the same address.
  if (!products_ && !rivals.empty() && !first_.evidence->model.is_lazy()) {
    replay(first_, {.lanes = 0,
                    .only = stage_,
                    .near_ties = &as_they_are,
                    .multiply = std::bind_front(&KnownProducts::learn, &products_.emplace())});
  }
  std::vector<Screened> passed;
  for (size_t first = 0; first < rivals.size(); first += kScreenedAtOnce) {
    std::vector<std::optional<Screened>> batch(std::min(kScreenedAtOnce, rivals.size() - first));
    reference::parallel_for(std::ssize(batch), [&](Index i) {
      batch[i] = screen(*rivals[first + i], as_they_are);
      if (batch[i] && batch[i]->misfit < kScreenShare && !base_.near_ties.of_contests.empty())
        batch[i] = screen(*rivals[first + i], base_.near_ties);
    });
    poll_interrupt();
    for (const auto& screened : batch) {
      if (screened) passed.push_back(*screened);
    }
  }
  std::ranges::stable_sort(passed, {}, &Screened::misfit);
  return passed;
}

std::vector<Explanation> Trial::confirm(std::span<const Screened> screened) const {
  std::map<Cause, size_t> tried;
  std::vector<Explanation> found;
  for (const Screened& each : screened) {
    if (!(each.misfit < kScreenShare)) break;
    if (++tried[each.rival->cause] > (each.rival->fitted ? kConfirmFitted : kConfirmEach)) continue;
    if (auto explanation = confirm(each)) found.push_back(*std::move(explanation));
  }
  return found;
}

Matrix Trial::predict(const std::function<void(Site, Rival::Subject)>& edit) const {
  const Rival rival{
      .apply = [&](Rival::Subject subject, const LaneView& lane, double) { edit(lane.site, subject); }};
  return predict(rival, 1, base_.near_ties);
}

std::optional<Matrix> Trial::variance_if(const std::function<void(Arithmetic&)>& declare) const {
  Arithmetics all = first_.arithmetics;
  std::ranges::for_each(all, declare);
  return variance_with(std::move(all));
}

std::optional<Matrix> Trial::variance_with(Arithmetics arithmetics) const {
  Case other = first_;
  other.arithmetics = std::move(arithmetics);
  const Replay replayed = replay(other, {.only = stage_});
  const NodeRows part = part_of(other, replayed);
  Comparison result = compare_noise(other, part);
  if (part.check.reach.size() > 0) apply_exact_rules(other, part, result);
  if (result.diverged()) return std::nullopt;
  return part.variance();
}

}  // namespace firstdiff
