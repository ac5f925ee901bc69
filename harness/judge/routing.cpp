#include "harness/judge/routing.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "harness/judge/comparison.h"
#include "harness/judge/lane.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

using reference::Flags;
using reference::ranking;
using reference::Routing;

// Of the experts outside a choice, no more than these are in doubt. It bounds the work where the noise is so
// wide that nothing can be seen anyway.
constexpr int kMostContenders = 16;
constexpr int kMostOpenGroups = 8;  // likewise

// The first traced activation of the layer that is computed from the choice.
struct Witness {
  Stage stage;
  bool is_linear;  // in the branches
};

std::optional<Witness> witness_of(const Case& c, const StageInfo& choice, bool of_every_row) {
  std::set<TensorId> reached{choice.id};
  bool bends = false;
  for (const StageInfo& stage : c.evidence->schema.layer(c.window.index)) {
    if (std::ranges::none_of(stage.inputs, [&](TensorId id) { return reached.contains(id); })) continue;
    bends = bends || stage.bends;
    if (of_every_row ? c.has_every_row(stage.id.stage) : c.tapped.contains(stage.id.stage))
      return Witness{stage.id.stage, !bends};
    reached.insert(stage.id);
  }
  return std::nullopt;
}

// The columns of a row that are flagged, from the best score down.
std::vector<Index> flagged(const Matrix& scores, const Flags& flags, Index row) {
  std::vector<Index> columns = ranking(scores, row);
  std::erase_if(columns, [&](Index e) { return !flags(row, e); });
  return columns;
}

// The first `count` of these columns, as one row of `width` flags.
Flags first_of(const std::vector<Index>& columns, int count, Index width) {
  Flags row = Flags::Zero(1, width);
  for (const Index column : std::span(columns).first(count)) row(0, column) = true;
  return row;
}

// The engine's largest weights. Where it has too few, as when one underflows, the best scores fill in.
void take_traced(const Matrix& weights, const Matrix& scores, Routing& routing) {
  const Flags used = weights.array() != 0;
  routing.taken.setZero();
  for (Index t = 0; t < scores.rows(); ++t) {
    std::vector<Index> order = ranking(scores, t);
    std::ranges::stable_sort(order, std::greater(), [&](Index e) {
      return std::isnan(weights(t, e)) ? HUGE_VAL : std::abs(weights(t, e));
    });
    for (int i = 0; i < routing.count; ++i) routing.taken(t, order[i]) = true;
  }
  routing.evaluated = routing.taken || used;
}

// Swaps contested rows of `terms` in and out while some multiple of their sum comes closer to the target.
// The multiple stands for the weights' sum and for any scale on the way to the target.
void fit_row(const Matrix& terms, const Eigen::RowVectorXd& target, const std::vector<bool>& open,
             Eigen::RowVectorXd& in) {
  const Matrix gram = reference::times_transposed(terms, terms),
               along = reference::times_transposed(target, terms);
  const auto fit = [&](const Eigen::RowVectorXd& x) {
    return along.row(0).dot(x) / std::sqrt(reference::times(x, gram).row(0).dot(x));
  };
  for (bool better = true; better;) {
    better = false;
    const Eigen::RowVectorXd start = in;
    double best = fit(start);
    for (Index i = 0; i < start.size(); ++i) {
      for (Index j = 0; j < start.size(); ++j) {
        if (!open[i] || !open[j] || start[i] == 0 || start[j] != 0) continue;
        Eigen::RowVectorXd other = start;
        std::swap(other[i], other[j]);
        if (const double value = fit(other); value > best)
          std::tie(best, in, better) = std::tuple(value, other, true);
      }
    }
  }
}

// Every lane takes as many of the contested columns as the exact one does, from its own starting point. The
// lanes are shuffled for each row, so that the rows' flips do not go together.
std::vector<Flags> take_turns(const Flags& row, const std::vector<Index>& open, std::mt19937_64& random) {
  const auto places = std::ranges::count_if(open, [&](Index e) { return row(0, e); });
  std::vector<Flags> turns(kLanes, row);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (Index i = 0; i < std::ssize(open); ++i) turns[lane](0, open[(lane + i) % open.size()]) = i < places;
    turns[lane].swap(turns[random() % (lane + 1)]);
  }
  return turns;
}

}  // namespace

Router::Router(const Case& c, const ReplayOptions& options) : case_(c), options_(options) {
  if (c.window.part != Window::layer) return;
  const Schema& schema = c.evidence->schema;
  for (const StageInfo& stage : schema.layer(c.window.index)) {
    if (stage.chosen > 0) stage_ = &stage;
  }
  if (!stage_) return;
  if (options.only && schema.order({c.window.index, *options.only}) < schema.order(stage_->id)) {
    chooser_.route = [](int, const Matrix&, Routing& routing) { routing.evaluated.setZero(); };
    return;
  }
  chooser_.route = [this](int lane, const Matrix& scores, Routing& routing) {
    return lane == 0 ? route_exactly(scores, routing) : route_noisily(lane, routing);
  };
  if (c.has_every_row(stage_->id.stage) || c.window.rows() == 0) return;
  if (options.near_ties) variance_ = options.near_ties->of_router;
  if (options.lanes > 0) measure_scores();
  if (variance_.size() == 0) return;
  const auto fit = [&](const Witness& witness) {
    witness.is_linear ? fit_to(witness.stage) : fit_by_trial(witness.stage);
    return std::exchange(fitted_, std::nullopt);
  };
  // A tensor that has only its last rows is a witness for those alone.
  const auto nearest = witness_of(c, *stage_, false), whole = witness_of(c, *stage_, true);
  if (nearest && c.window.has_last_only(nearest->stage)) fitted_last_ = fit(*nearest);
  if (whole) fitted_ = fit(*whole);
}

// A choice is made either by the router's logits, or by scores that are a stage between the two.
void Router::measure_scores() {
  const Stage source = stage_->inputs.at(0).stage;
  const bool by_logits = stage_->inputs.size() == 1;
  Matrix exact_scores;
  if (const auto traced = case_.tapped.find(source); case_.is_given(source)) {
    exact_scores = traced->second;
    variance_ = rounding_variance(case_.arithmetics.of(source).type, exact_scores);
  } else {
    const ReplayOptions probe{.edit = options_.edit, .edited = options_.edited, .only = source};
    std::vector<Matrix> scores(kLanes + 1);
    const Chooser none{[&](int lane, const Matrix& seen, Routing& routing) {
      scores[lane] = seen;
      routing.evaluated.setZero();
    }};
    Exact exact(case_, probe);
    run_lane(case_, probe, 0, exact, none);
    reference::parallel_for(
        kLanes, [&](Index i) { run_noisy_lane(case_, probe, static_cast<int>(i) + 1, exact, none); });
    exact_scores = scores[0];
    variance_.setZero(exact_scores.rows(), exact_scores.cols());
    for (const Matrix& lane : scores) variance_ += (lane - exact_scores).cwiseAbs2() / kLanes;
    // Few lanes may miss the noise of one score. A row's logits all have much the same. Probabilities have
    // theirs in proportion, so only those near the edge of the choice are alike.
    for (Index t = 0; t < variance_.rows(); ++t) {
      std::vector<Index> alike = ranking(exact_scores, t);
      if (!by_logits) {
        alike.resize(std::min<size_t>(alike.size(), 2 * stage_->chosen + 2));
        alike.erase(alike.begin(), alike.begin() + stage_->chosen / 2);
      }
      variance_.row(t) = variance_.row(t).cwiseMax(variance_.row(t)(alike).mean());
    }
  }
  // The choice may be made among rounded probabilities, whose relative error is an absolute one of a logit.
  if (by_logits) exact_scores.setOnes();
  add_rounding_variance(case_.arithmetics.of(stage_->id.stage).type, exact_scores, variance_);
}

std::vector<std::vector<Index>> Router::eligible(const Matrix& scores, reference::Groups groups,
                                                 Index row) const {
  if (groups.count == 1) return {ranking(scores, row)};
  const Matrix totals = groups.totals(scores, row, scores), variance = groups.totals(scores, row, variance_);
  const std::vector<Index> order = ranking(totals, 0);
  const auto could_lose = [&](Index better, Index worse) {
    return totals(0, better) - totals(0, worse) <=
           kAlarm * std::sqrt(variance(0, better) + variance(0, worse));
  };
  // Of the groups nearest the edge of the choice, every subset of the right size is considered.
  const int first = std::max(0, groups.used - kMostOpenGroups / 2),
            end = std::min(groups.count, first + kMostOpenGroups);
  std::vector<char> in(order.size());
  std::fill_n(in.begin(), groups.used, 1);
  std::vector<std::vector<Index>> all;
  do {
    std::vector<Index> runs;
    bool possible = true;
    for (int i = 0; i < groups.count; ++i) {
      if (in[i] == 0) continue;
      runs.push_back(order[i]);
      for (int better = 0; better < i; ++better)
        possible = possible && (in[better] != 0 || could_lose(order[better], order[i]));
    }
    if (possible) all.push_back(groups.ranking_within(runs, scores, row));
  } while (std::prev_permutation(in.begin() + first, in.begin() + end));
  return all;
}

// Those in a choice that could have been left out, and those outside it that could have been taken.
Flags Router::contested(const Matrix& scores, const Routing& best) const {
  Flags open = Flags::Zero(scores.rows(), scores.cols());
  for (Index t = 0; t < scores.rows(); ++t) {
    for (const std::vector<Index>& columns : eligible(scores, best.groups, t)) {
      const auto outside = std::span(columns).subspan(best.count);
      for (const Index in : std::span(columns).first(best.count)) {
        for (const Index out : outside.first(std::min<size_t>(outside.size(), kMostContenders))) {
          if (scores(t, in) - scores(t, out) <= kAlarm * std::sqrt(variance_(t, in) + variance_(t, out)))
            open(t, in) = open(t, out) = true;
        }
      }
      open.row(t) = open.row(t) || first_of(columns, best.count, scores.cols()) != best.taken.row(t);
    }
  }
  return open;
}

// One exact lane gives every branch that is in question, and the witness without any branch.
void Router::fit_to(Stage witness) {
  Matrix scores, weights;
  Flags open, evaluated;
  std::map<Index, Matrix> branches;
  const Chooser candidates{[&](int, const Matrix& seen, Routing& routing) {
                             scores = seen;
                             weights = routing.weights;
                             fitted_ = routing.taken;
                             open = contested(seen, routing);
                             evaluated = routing.evaluated =
                                 (routing.taken || open) && open.rowwise().any().replicate(1, open.cols());
                             routing.taken.setZero();
                           },
                           [&](int column, const Matrix& result) { branches[column] = result; }};
  const ReplayOptions probe{.lanes = 0, .edit = options_.edit, .only = witness};
  Exact exact(case_, probe);
  const Matrix& engine = case_.tapped.at(witness);
  const Matrix target = engine - run_lane(case_, probe, 0, exact, candidates).computed.at({kEmpty, witness});

  std::vector<Index> next_row(scores.cols());  // of each branch
  for (Index t = 0; t < scores.rows(); ++t) {
    const std::vector<Index> columns = flagged(scores, evaluated, t);
    if (columns.empty()) continue;
    // Rounding is relative, so an outlier channel must not decide.
    const Eigen::RowVectorXd trust =
        (engine.row(t).array().abs() + engine.row(t).cwiseAbs().mean()).inverse();
    Matrix terms(columns.size(), engine.cols());
    Eigen::RowVectorXd in(columns.size());
    std::vector<bool> movable;
    for (Index i = 0; i < terms.rows(); ++i) {
      const Index e = columns[i];
      terms.row(i) = weights(t, e) * branches.at(e).row(next_row[e]++).cwiseProduct(trust);
      in[i] = (*fitted_)(t, e) ? 1 : 0;
      movable.push_back(open(t, e));
    }
    fit_row(terms, target.row(t).cwiseProduct(trust), movable, in);
    for (Index i = 0; i < terms.rows(); ++i) (*fitted_)(t, columns[i]) = in[i] != 0;
  }
}

// Each exact replay tries another choice in every row. Other groups are tried first, since they change many
// experts at once. Experts' results have little in common, so one that is wrongly left out then improves the
// fit whichever it replaces. A swap is thus found in two short searches: the best expert to bring in, and
// then the best to drop for it.
void Router::fit_by_trial(Stage witness) {
  Matrix scores;
  Routing best;
  Flags open, trial;
  const Chooser trying{[&](int, const Matrix& seen, Routing& routing) {
    if (scores.size() == 0) {
      scores = seen;
      best = routing;
      trial = routing.taken;
      open = contested(seen, routing);
    }
    routing.taken = trial;
    routing.evaluated = trial && open.rowwise().any().replicate(1, open.cols());
  }};
  const auto engine = case_.tapped.at(witness).array();
  // Rounding is relative, so an outlier channel must not decide.
  const Matrix size = engine.abs().colwise() + (engine.abs().rowwise().mean() + 1e-300);
  const auto misfits = [&]() -> Eigen::VectorXd {
    const ReplayOptions probe{.lanes = 0, .edit = options_.edit, .only = witness};
    Exact exact(case_, probe);
    const Matrix value = run_lane(case_, probe, 0, exact, trying).computed.at({kEmpty, witness});
    return ((engine - value.array()) / size.array()).matrix().rowwise().squaredNorm();
  };
  // Gives each open row the best of its `choices`, and returns their misfits.
  const auto take_best = [&](Flags& taken, const std::function<std::vector<Flags>(Index)>& choices) {
    std::vector<std::vector<Flags>> lists(open.rows());
    for (Index t = 0; t < open.rows(); ++t) lists[t] = open.row(t).any() ? choices(t) : std::vector<Flags>();
    Eigen::VectorXd least = Eigen::VectorXd::Constant(open.rows(), HUGE_VAL);
    for (size_t i = 0; std::ranges::any_of(lists, [i](const auto& list) { return i < list.size(); }); ++i) {
      for (Index t = 0; t < open.rows(); ++t) {
        if (i < lists[t].size()) trial.row(t) = lists[t][i];
      }
      const Eigen::VectorXd now = misfits();
      for (Index t = 0; t < open.rows(); ++t) {
        if (i >= lists[t].size() || !(now[t] < least[t])) continue;
        least[t] = now[t];
        taken.row(t) = trial.row(t);
      }
    }
    return least;
  };

  Eigen::VectorXd misfit = misfits();
  if (best.groups.count > 1) {
    misfit = take_best(best.taken, [&](Index t) {
      std::vector<Flags> choices;
      for (const std::vector<Index>& columns : eligible(scores, best.groups, t))
        choices.push_back(first_of(columns, best.count, scores.cols()));
      return choices;
    });
  }
  while (open.any()) {
    const Flags inside = open && best.taken, outside = open && !best.taken;
    const auto swaps = [&](Index t, const std::vector<Index>& outs, const std::vector<Index>& ins) {
      std::vector<Flags> choices;
      for (const Index out : outs) {
        for (const Index in : ins) {
          Flags& choice = choices.emplace_back(best.taken.row(t));
          std::swap(choice(0, out), choice(0, in));
        }
      }
      return choices;
    };
    Flags next = best.taken;
    take_best(next, [&](Index t) {
      return swaps(t, {flagged(scores, inside, t).back()}, flagged(scores, outside, t));
    });
    const Flags brought = next && outside;
    const Eigen::VectorXd now = take_best(
        next, [&](Index t) { return swaps(t, flagged(scores, inside, t), flagged(scores, brought, t)); });
    for (Index t = 0; t < open.rows(); ++t) {
      if (now[t] < misfit[t]) {
        misfit[t] = now[t];
        best.taken.row(t) = next.row(t);
      } else {
        open.row(t).setZero();
      }
    }
  }
  fitted_ = best.taken;
}

void Router::route_exactly(const Matrix& scores, Routing& routing) {
  scores_ = scores;
  const Stage choice = stage_->id.stage;
  std::optional<Routing> of_last_rows;
  if (case_.window.has_last_only(choice)) {
    take_traced(case_.tapped.at(choice), scores, of_last_rows.emplace(routing));
  } else if (fitted_last_) {
    of_last_rows.emplace().taken = *fitted_last_;
    of_last_rows->evaluated = *fitted_last_;
  }
  if (case_.has_every_row(choice)) {
    take_traced(case_.tapped.at(choice), scores, routing);
  } else if (fitted_) {
    routing.evaluated = routing.taken = *fitted_;
  } else if (variance_.size() > 0 && options_.lanes > 0) {
    const Flags open = contested(scores, routing);
    routing.evaluated = routing.taken || open;
    std::mt19937_64 random(seed_of(case_.window));
    for (Index t = 0; t < scores.rows(); ++t) {
      if (open.row(t).any()) turns_[t] = take_turns(routing.taken.row(t), flagged(scores, open, t), random);
    }
  }
  for (const Index t : of_last_rows ? case_.window.last_rows() : std::vector<Index>()) {
    routing.taken.row(t) = of_last_rows->taken.row(t);
    routing.evaluated.row(t) = of_last_rows->evaluated.row(t);
    turns_.erase(t);
  }
  exact_ = routing;
}

void Router::route_noisily(int lane, Routing& routing) const {
  routing = exact_;
  for (const auto& [row, turns] : turns_) routing.taken.row(row) = turns[(lane - 1) % kLanes];
}

// Empty if the exact lane's choice is within noise of the best among `columns`.
std::string Router::fault_in_choice(const std::vector<Index>& columns, Index row) const {
  const std::vector<Index> chosen = flagged(scores_, exact_.taken, row);
  for (const Index e : chosen) {
    if (std::ranges::count(columns, e) == 0)
      return fmt::format("expert {} was chosen, but its group is not among the best {}", e,
                         exact_.groups.used);
  }
  const auto out = std::ranges::find_if(columns, [&](Index e) { return !exact_.taken(row, e); });
  if (out == columns.end()) return {};
  const Index in = chosen.back();
  const double gap = scores_(row, *out) - scores_(row, in),
               noise = std::sqrt(variance_(row, in) + variance_(row, *out));
  if (!(gap > kAlarm * noise)) return {};
  return fmt::format(
      "expert {} was chosen, but expert {} has a {} {:.3g} higher, where rounding explains {:.2g}", in, *out,
      case_.evidence->schema.at(stage_->inputs.at(0)).label, gap, kAlarm * noise);
}

std::map<Index, std::string> Router::wrong_choices() {
  std::map<Index, std::string> wrong;
  const reference::Groups groups = exact_.groups;
  std::vector<bool> is_traced(case_.window.rows(), case_.has_every_row(stage_->id.stage));
  for (const Index t : case_.window.last_rows()) is_traced[t] = true;
  for (Index t = 0; t < scores_.rows(); ++t) {
    if (!is_traced[t]) continue;
    const std::vector<Index> best = groups.ranking_within(groups.best(scores_, t), scores_, t);
    if (std::ranges::all_of(std::span(best).first(exact_.count), [&](Index e) { return exact_.taken(t, e); }))
      continue;
    if (variance_.size() == 0) measure_scores();
    const auto is_allowed = [&](const std::vector<Index>& columns) {
      return fault_in_choice(columns, t).empty();
    };
    if (std::ranges::none_of(eligible(scores_, groups, t), is_allowed)) wrong[t] = fault_in_choice(best, t);
  }
  return wrong;
}

}  // namespace firstdiff
