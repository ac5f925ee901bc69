#include "harness/diagnose/search.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "harness/diagnose/stretch.h"

namespace firstdiff {
namespace {

using reference::Flags;

// What a search may cost, in multiplications: some ten seconds of one core, or one for a divergence that is
// not the first. It is counted and not timed, so that every machine gives the same answer.
constexpr double kFullWork = 2e11, kBriefWork = 3e10;
// A replay counts as this much however small the model, which bounds the rivals to some thousands.
constexpr double kLeastWork = 4e7;
constexpr double kRoutingReplays = 10;  // that it takes to find an untraced choice of experts

// Shares of the squared error. A rival that leaves less than the first is no accident. The second is asked
// where the search was free to choose an extent, or to change many layers.
constexpr double kBeyondDoubt = 0.02, kCloseFit = 0.05;
constexpr double kBetterFit = 0.75, kWorseFit = 1.5;  // ratios of what two rivals leave

constexpr size_t kLeaders = 16;    // of a pair: the rivals that each remove most,
constexpr int kLeadersEach = 3;    // but no more than this of one cause
constexpr Index kLeastExtent = 8;  // elements

// Of one exact replay of a block, for one of its stages or for all.
double work_of(const Case& c, std::optional<Stage> only) {
  constexpr double kDecodingRows = 8, kOtherSteps = 30;  // what a weight and an element cost beside a product
  constexpr double kSoftmaxSteps = 100;                  // and a score
  const Schema& schema = c.evidence->schema;
  const auto rows = static_cast<double>(c.window.rows()), hidden = static_cast<double>(schema.hidden());
  const auto stages = c.window.part == Window::layer   ? schema.layer(c.window.index)
                      : c.window.part == Window::embed ? schema.embedding()
                                                       : schema.head();
  const auto length = static_cast<double>(c.window.spans.back().length(c.evidence->history()));
  double work = 0;
  for (const StageInfo& stage : stages) {
    const auto width = static_cast<double>(stage.width());
    if (stage.role == Role::attention) {  // two products, and a softmax for each head
      double seen = length;
      for (const TensorId input : stage.inputs) {
        if (const Index reach = schema.at(input).reach; reach > 0 && c.window.is_long(c.evidence->history()))
          seen = std::min(seen, static_cast<double>(reach) + rows);
      }
      work += rows * seen * (2 * width + kSoftmaxSteps * width / static_cast<double>(stage.head_width()));
    }
    if (stage.kind == StageKind::cache) {
      work += kOtherSteps * width * length;
    } else if (stage.is_state()) {
      work += kDecodingRows * rows * width * stage.rows;
    } else {
      const bool is_computed = stage.id.stage == only || !c.has_every_row(stage.id.stage);
      work += kOtherSteps * rows * width + (is_computed ? (rows + kDecodingRows) * width * hidden : 0);
    }
  }
  const bool routes = std::ranges::any_of(
      stages, [&](const StageInfo& s) { return s.chosen > 0 && !c.has_every_row(s.id.stage); });
  return std::max(work, kLeastWork) * (routes ? kRoutingReplays : 1);
}

double work_of(const Trial& trial) {
  return work_of(trial.first_span(), trial.target().check.stage->id.stage);
}

// Where not all can be tried, the first of each site and cause go before the second of any: those that
// enumerate offsets and lengths must not crowd out the rest.
void keep_affordable(std::vector<Rival>& rivals, double replays) {
  constexpr double kFitReplays = 4;
  const auto cost = [](const Rival& r) {
    return r.fitted ? kFitReplays + static_cast<double>(r.starts.size()) : 1;
  };
  std::map<std::pair<std::optional<Site>, Cause>, double> spent;
  std::vector<std::pair<double, size_t>> turns(rivals.size());
  for (size_t i = 0; i < rivals.size(); ++i)
    turns[i] = {spent[{rivals[i].site, rivals[i].cause}] += cost(rivals[i]), i};
  std::ranges::sort(turns);
  std::vector<size_t> kept;
  for (const auto& [turn, i] : turns) {
    if ((replays -= cost(rivals[i])) >= 0) kept.push_back(i);
  }
  std::ranges::sort(kept);
  std::vector<Rival> chosen(kept.size());
  std::ranges::transform(kept, chosen.begin(), [&](size_t i) { return std::move(rivals[i]); });
  rivals = std::move(chosen);
}

// Of the explanations from a wide search, those that fit best and leave at most this share.
std::vector<Explanation> best_of(std::vector<Explanation> found, double share) {
  // Among so many fits, one may come near by chance. The right one leaves real noise, which is under the
  // model's.
  std::erase_if(found, [&](const Explanation& e) {
    return e.misfit > share || e.varies() || (e.is_fitted && e.mean_square > 1 && e.misfit > kBeyondDoubt);
  });
  if (!std::ranges::all_of(found, &Explanation::is_loose))
    std::erase_if(found, std::mem_fn(&Explanation::is_loose));
  if (found.empty()) return found;
  const double least = std::ranges::min(found, {}, &Explanation::misfit).misfit;
  std::erase_if(found,
                [&](const Explanation& e) { return e.misfit > kWorseFit * least && e.mean_square > 0.01; });
  // A number that can be fitted fits the special cases too.
  if (!std::ranges::all_of(found, &Explanation::is_fitted))
    std::erase_if(found, std::mem_fn(&Explanation::is_fitted));
  return found;
}

// The wrong rows times the wrong channels, if all else is plainly right. A head counts whole.
std::optional<Flags> extent_of(const NodeRows& part) {
  constexpr double kRight = 2;  // a mean z² up to this is noise
  const Eigen::ArrayXXd z2 = part.z().array().square();
  const Index size = part.check.stage->head_width();
  Flags rows = z2.rowwise().mean() > kRight || z2.rowwise().maxCoeff() > 4 * kAlarm * kAlarm;
  // A mistake that grows from nothing, as one of RoPE does, spares the first rows by itself.
  if (2 * rows.count() > rows.size()) rows.setOnes();
  const Eigen::ArrayXXd in_rows = rows.replicate(1, z2.cols()).select(z2, 0);
  Flags channels = in_rows.colwise().sum() > 2 * kAlarm * kAlarm + kRight * static_cast<double>(rows.count());
  for (Index first = 0; first < channels.size(); first += size) {
    auto head = channels.middleCols(first, size);
    if (4 * head.count() > size) head.setOnes();
  }
  Flags extent = rows.replicate(1, z2.cols()) && channels.replicate(z2.rows(), 1);
  if (extent.all()) {
    extent = (z2.rowwise().mean() > kRight).replicate(1, z2.cols());
    if (extent.all()) return {};
  }
  const auto outside = static_cast<double>(extent.size() - extent.count());
  if (extent.count() < kLeastExtent || !(extent.select(0, z2).sum() <= kRight * outside)) return {};
  return extent;
}

std::string count_of(const Flags& flags, std::string_view noun, Index first_number = 0) {
  constexpr Index kListed = 4;
  if (flags.count() > kListed || flags.all())
    return fmt::format("{} of {} {}s", flags.count(), flags.size(), noun);
  std::vector<Index> which;
  for (Index i = 0; i < flags.size(); ++i) {
    if (flags(i)) which.push_back(first_number + i);
  }
  return fmt::format("{}{} {}", noun, which.size() > 1 ? "s" : "", fmt::join(which, ", "));
}

}  // namespace

std::string describe_extent(const NodeRows& part, const Flags& wrong, Index position) {
  const StageInfo& stage = *part.check.stage;
  if (!wrong.any()) return {};
  const Flags channels = wrong.colwise().any();
  std::vector<std::string> parts;
  if (part.rows > 1) {
    parts.push_back(stage.is_state() ? count_of(wrong.rowwise().any(), stage.axes[0], part.first)
                                     : count_of(wrong.rowwise().any(), "position", position));
  }
  if (const Index size = stage.head_width(); size < stage.width()) {
    parts.push_back(
        count_of(Flags::Map(channels.data(), stage.width() / size, size).rowwise().any(), "head"));
  }
  parts.push_back(count_of(channels, stage.kind == StageKind::accumulated ? "element" : "channel"));
  return fmt::format("{}", fmt::join(parts, "; "));
}

void keep_affordable(std::vector<Rival>& rivals, const Trial& trial, Effort effort) {
  keep_affordable(rivals, (effort == Effort::full ? kFullWork : kBriefWork) / work_of(trial));
}

std::vector<Trial::Screened> Search::screen(std::span<const Rival> rivals) {
  if (!preview_) preview_ = work_of(trial_) > kLeastWork ? Preview::of(trial_) : nullptr;
  return *preview_ ? (*preview_)->screen(rivals) : trial_.screen(rivals);
}

std::vector<Explanation> Search::usual() {
  usual_ = trial_.rivals(Survey::only_usual).usual;
  screened_ = screen(usual_);
  return trial_.confirm(screened_);
}

bool Search::survey_further() {
  if (effort_ == Effort::usual || (effort_ == Effort::brief && kBriefWork / work_of(trial_) < 100))
    return false;
  further_ = trial_.rivals(Survey::only_further).further;
  keep_affordable(further_, trial_, effort_);
  return true;
}

std::vector<Explanation> Search::better_than(const std::vector<Explanation>& found) {
  const Explanation& best = *std::ranges::min_element(found, {}, &Explanation::misfit);
  const bool is_unproven = best.factor && best.factor->kind == Factor::unproven;
  if ((best.misfit < kBeyondDoubt && !is_unproven) || !survey_further()) return {};
  std::vector<Trial::Screened> screened = screen(further_);
  std::erase_if(screened, [&](const Trial::Screened& s) {
    return s.rival->loose || s.misfit > kBetterFit * best.misfit;
  });
  return best_of(trial_.confirm(screened), 1);
}

std::vector<Explanation> Search::further() {
  if (!survey_further()) return {};
  const std::vector<Trial::Screened> screened = screen(further_);
  screened_.insert(screened_.end(), screened.begin(), screened.end());
  std::vector<Explanation> found = best_of(trial_.confirm(screened), 1);
  // A loose rival may copy what a plain one does to a part of the tensor.
  if (std::ranges::all_of(found, &Explanation::is_loose)) {
    if (std::vector<Explanation> plain = confined(); !plain.empty()) return plain;
  }
  return found;
}

std::vector<Explanation> Search::confined() const {
  const NodeRows& target = trial_.target();
  const auto extent = extent_of(target);
  if (!extent || target.check.reach.size() > 0) return {};
  // What was never written is zero, as are the results of many formulas.
  const bool is_blank = extent->select(target.engine(), 0).isZero(0);
  const Case& c = trial_.first_span();
  const std::string where =
      ", but only in " +
      describe_extent(target, *extent, c.evidence->history()[target.node].position + c.window.spans[0].first);
  const auto shared = std::make_shared<const Flags>(*extent);
  std::vector<Rival> rivals;
  for (const auto* some : {&usual_, &further_}) {
    std::ranges::copy_if(*some, std::back_inserter(rivals), [&](const Rival& r) {
      return !r.loose && (!is_blank || r.cause == Cause::state_not_written);
    });
  }
  keep_affordable(rivals, trial_, effort_);
  for (Rival& rival : rivals) rival.extent = shared;
  std::vector<Trial::Screened> screened = trial_.screen(rivals);
  // The usual rivals go first, as they do on the whole tensor.
  const auto is_further = [&](const Trial::Screened& s) {
    return std::ranges::none_of(
        usual_, [&](const Rival& r) { return r.message == s.rival->message && r.site == s.rival->site; });
  };
  std::erase_if(screened, [](const Trial::Screened& s) { return s.misfit > kCloseFit; });
  const auto others = std::ranges::stable_partition(screened, std::not_fn(is_further));
  std::vector<Explanation> found = best_of(trial_.confirm({screened.begin(), others.begin()}), kCloseFit);
  if (found.empty()) found = best_of(trial_.confirm(others), kCloseFit);
  for (Explanation& e : found) e.suffix = where;
  return found;
}

// Two at most. Three can be made to mimic one mistake that no rival has.
std::vector<Explanation> Search::together() const {
  const auto is_plain = [](const Rival& r) { return !r.loose && !r.alone && !r.declare && r.piece == 0; };
  const auto joined = [](const Rival& leader, Rival other) {
    other.second = std::make_shared<Rival>(leader);
    other.cause = leader.cause;
    if (!other.fitted) {
      other.message = leader.message + "; and also " + other.message;
      return other;
    }
    other.starts = {1};
    other.tell = [first = leader.message, what = other.message](double factor) {
      return fmt::format("{}; and also {} is off by a factor of {:.4g}", first, what, factor);
    };
    return other;
  };
  std::vector<Trial::Screened> best = screened_;
  std::ranges::stable_sort(best, {}, &Trial::Screened::misfit);
  std::map<Cause, int> taken;
  std::erase_if(best, [&](const Trial::Screened& s) {
    return s.rival->fitted || !is_plain(*s.rival) || ++taken[s.rival->cause] > kLeadersEach;
  });
  best.resize(std::min(best.size(), kLeaders));
  if (best.empty()) return {};
  std::vector<Rival> pairs;
  for (size_t i = 0; i < best.size(); ++i) {
    for (size_t j = i + 1; j < best.size(); ++j) pairs.push_back(joined(*best[i].rival, *best[j].rival));
    // Alone, a mistake may have hidden behind a larger one.
    for (const Rival& other : std::span(usual_).first(i < 2 ? usual_.size() : 0)) {
      if (is_plain(other) && !other.tell && &other != best[i].rival)
        pairs.push_back(joined(*best[i].rival, other));
    }
  }
  keep_affordable(pairs, kFullWork / 4 / work_of(trial_));
  // The second must do its part: a poor fit is not mended by adding any other.
  const double most = std::min(kBeyondDoubt, best[0].misfit / 10);
  std::vector<Trial::Screened> screened = trial_.screen(pairs);
  std::erase_if(screened, [&](const Trial::Screened& s) { return s.misfit > most; });
  std::vector<Explanation> found = best_of(trial_.confirm(screened), most);
  found.resize(std::min<size_t>(found.size(), 1));
  return found;
}

// A batch's pieces go through one kernel. Its mistake may give one of them values that the trace does not
// have, and take from another values that it has.
std::vector<Explanation> Search::in_another_piece() const {
  const Case& whole = trial_.whole();
  const History& history = whole.evidence->history();
  const auto segments = whole.window.segments(history);
  for (size_t i = 1; i < segments.size() && history[segments[i].id].event == history[segments[0].id].event;
       ++i) {
    if (trial_.diverges_in(segments[i].id) != true) continue;
    Case later = whole;
    later.window.spans = {whole.window.spans[i]};
    later.inputs = {whole.inputs[i]};
    for (auto* values : {&later.tapped, &later.size_of_terms}) {
      for (auto& [stage, value] : *values)
        value = value.middleRows(segments[i].first, segments[i].rows).eval();
    }
    const Trial trial(later, trial_.target().check.stage->id);
    Search search(trial, Effort::brief);
    std::vector<Explanation> found = search.close_fits();
    for (Explanation& e : found)
      e.suffix += fmt::format(" (as sequence {} of the batch shows)", history[segments[i].id].seq);
    return found;
  }
  return {};
}

// Without the fitted and the loose ones, which would fit here what other evidence has just refuted.
std::vector<Explanation> Search::close_fits() {
  const auto close = [](std::vector<Explanation> found) {
    std::erase_if(found, [](const Explanation& e) { return e.is_fitted || e.is_loose; });
    return best_of(std::move(found), kBeyondDoubt);
  };
  std::vector<Explanation> found = close(usual());
  return found.empty() ? close(further()) : found;
}

std::vector<Explanation> Search::in_every_layer() const {
  const Case& c = trial_.first_span();
  const TensorId id = trial_.target().check.stage->id;
  const Stretch stretch(c, id);
  if (stretch.empty()) return {};
  const Trial trial(c, id, &stretch);
  std::vector<Rival> rivals = stretch.rivals(trial.target());
  double work = work_of(c, id.stage);
  for (const Case& block : stretch.blocks()) work += work_of(block, {});
  // One kernel serves many operations, so those that change all of a kind come first.
  std::ranges::stable_partition(rivals, [](const Rival& r) { return !r.site; });
  keep_affordable(rivals, 2 * kFullWork / work);
  const std::vector<Trial::Screened> screened = trial.screen(rivals);
  std::vector<Explanation> found = best_of(trial.confirm(screened), kCloseFit);
  for (Explanation& e : found) {
    const Rival& rival = *e.rival;
    for (const Case& block : stretch.blocks()) {
      if (block.window.part == Window::layer && stretch.applies(rival, block.window) &&
          (!e.site || c.evidence->schema.find(TensorId{block.window.index, e.site->stage})))
        e.layers.push_back(block.window.index);
    }
    if (!e.layers.empty())
      e.suffix = e.layers.size() > 1 ? ", in every layer" : fmt::format(", in layer {}", e.layers[0]);
  }
  return found;
}

// A mistake may change what a tap holds in a way that no rival foresees, as where two operations have changed
// places. The layer's output then still bears it out.
std::vector<Explanation> Search::with_fewer_taps() const {
  Case coarse = trial_.first_span();
  const TensorId output{coarse.window.index, Stage::output};
  if (trial_.target().check.stage->id == output || !coarse.tapped.contains(Stage::output) ||
      coarse.window.rows() == 0)
    return {};
  const auto is_inner = [](Stage stage) { return stage != Stage::output && stage != Stage::input; };
  if (std::erase_if(coarse.tapped, [&](const auto& tap) { return is_inner(tap.first); }) == 0) return {};
  std::erase_if(coarse.size_of_terms, [&](const auto& tap) { return is_inner(tap.first); });
  std::erase_if(coarse.window.tapped, is_inner);
  std::erase_if(coarse.window.last_only, is_inner);
  const Trial trial(coarse, output);
  if (!compare_noise(coarse, trial.target()).diverged()) return {};
  std::vector<Explanation> found = Search(trial, Effort::brief).close_fits();
  // The taps have shown that the mistake is made no later than the diverging tensor.
  const Schema& schema = coarse.evidence->schema;
  std::erase_if(found, [&](const Explanation& e) {
    return e.site && e.cause != Cause::update_order &&
           schema.order({output.layer, e.site->stage}) > schema.order(trial_.target().check.stage->id);
  });
  return found;
}

std::vector<Explanation> Search::last_resorts() {
  if (effort_ != Effort::full) return {};
  for (const auto resort :
       {&Search::together, &Search::in_another_piece, &Search::in_every_layer, &Search::with_fewer_taps}) {
    if (std::vector<Explanation> found = (this->*resort)(); !found.empty()) return found;
  }
  return {};
}

}  // namespace firstdiff
