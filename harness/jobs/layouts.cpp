#include "harness/jobs/layouts.h"

#include <numeric>
#include <set>

#include "harness/jobs/focus.h"

namespace firstdiff {
namespace {

// Values in a wrong order are off by about their own size, and a cache of 4 bits by a tenth of that.
constexpr double kMostLeftByLayout = 0.1;  // of the squared error

using LayoutChange = std::function<void(OwnLayout&)>;

// Finding out for certain takes a pass of the model, and a PyTorch source must be traced for that.
bool may_have_pairs(const Schema& schema, const StageInfo& stage) {
  if (stage.id.layer == kNoLayer || stage.role == Role::norm || stage.role == Role::residual) return false;
  const auto layer = schema.layer(stage.id.layer);
  const auto attention = std::ranges::find(layer, Role::attention, &StageInfo::role);
  return std::ranges::count(layer, Role::rotation, &StageInfo::role) > 0 &&
         (attention == layer.end() || schema.order(stage.id) < schema.order(attention->id));
}

class LayoutSearch {
 public:
  LayoutSearch(const Ranks& ranks, const Evidence& evidence)
      : ranks_(ranks), evidence_(evidence), declared_(ranks.mapping().layout) {}

  // Of those that fit, the one that changes the least.
  LayoutChange find(const Scene& scene, TensorId id) const {
    const Focus focus(evidence_, scene, id, 0);
    const Matrix exact = focus.exact();
    const double bound =
        kMostLeftByLayout * std::fmin((focus.engine() - exact).squaredNorm(), exact.squaredNorm());
    if (!(bound > 0)) return {};
    for (const LayoutChange& change : changes_for(focus.stage())) {
      poll_interrupt();
      OwnLayout layout = declared_;
      change(layout);
      try {
        const auto trace = ranks_.under(layout, id).view();
        if (trace->has(focus.key()) &&
            (focus.rows_of(trace->read(focus.key()), Matrix::Zero(exact.rows(), exact.cols())) - exact)
                    .squaredNorm() < bound)
          return change;
      } catch (const InputError&) {
        // The shapes in the files rule it out.
      }
    }
    return {};
  }

 private:
  std::vector<LayoutChange> changes_for(const StageInfo& stage) const {
    std::vector<LayoutChange> all, orders = other_orders(stage);
    if (const LayoutChange pairs = other_pairs(stage)) {
      all.push_back(pairs);
      all.insert(all.end(), orders.begin(), orders.end());
      for (const LayoutChange& order : orders) {
        all.emplace_back([pairs, order](OwnLayout& layout) {
          pairs(layout);
          order(layout);
        });
      }
    } else {
      all = std::move(orders);
    }
    // Only what follows a sum can show that the engine has taken it, and nothing follows the head.
    if (ranks_.tp_size() > 1 && !stage.is_state() && !stage.in_head &&
        ranks_.cut_of(stage.id)->kind == Cut::whole) {
      const bool is_own = declared_.joins.contains(name_of(stage.id));
      all.emplace_back([name = is_own ? name_of(stage.id) : std::string(name_of(stage.id.stage)),
                        was_sum = ranks_.is_sum(stage.id)](OwnLayout& layout) {
        if (was_sum && !name.starts_with("layers.")) {
          layout.joins.erase(name);
        } else {
          layout.joins[name] = was_sum ? Join::replica : Join::sum;
        }
      });
    }
    return all;
  }

  std::vector<LayoutChange> other_orders(const StageInfo& stage) const {
    constexpr size_t kMostAxes = 4;
    // A mapping names a stage's axes as its first tensor has them.
    const auto& all = evidence_.schema.all();
    const auto first = std::ranges::find(all, stage.id.stage, [](const StageInfo& s) { return s.id.stage; });
    if (first->axes != stage.axes || stage.axes.size() > kMostAxes) return {};
    std::vector<LayoutChange> changes;
    AxisOrder order(stage.axes.size());
    std::iota(order.begin(), order.end(), 0);
    do {
      const AxisOrder written = std::ranges::is_sorted(order) ? AxisOrder() : order;
      if (written == declared_.axes_of(stage)) continue;
      changes.emplace_back([written, name = stage.id.stage](OwnLayout& layout) {
        layout.axes[name] = written;
        if (written.empty()) layout.axes.erase(name);
      });
    } while (std::ranges::next_permutation(order).found);
    // Where an axis has one element, several orders fit. Engines seldom move the innermost.
    std::ranges::stable_partition(changes, [&](const LayoutChange& change) {
      OwnLayout layout;
      change(layout);
      return layout.axes.empty() || layout.axes.begin()->second.back() + 1 == std::ssize(stage.axes);
    });
    return changes;
  }

  // An engine's pairs are usually in one order throughout, or from the rotation on. So the first guess is
  // that every stage has the other order, but those that have passed before this one.
  LayoutChange other_pairs(const StageInfo& stage) const {
    if (!may_have_pairs(evidence_.schema, stage)) return {};
    const RotarySpans* spans = nullptr;
    try {
      spans = &ranks_.mapping().model().rotary();
    } catch (const InputError&) {
      return {};  // The source cannot be traced for the probe's tokens.
    }
    if (!spans->contains(stage.id)) return {};
    const Pairs own = spans->at(stage.id).order;
    const Pairs other = declared_.pairs_of(stage.id.stage).value_or(own) == Pairs::halves ? Pairs::interleaved
                                                                                          : Pairs::halves;
    const bool is_first_guess = !declared_.pairs && declared_.pairs_by_stage.empty();
    std::set<TensorId> traced;
    for (const auto& [key, shape] : evidence_.trace.shapes()) {
      if (spans->contains(key.id)) traced.insert(key.id);
    }
    std::map<Stage, Pairs> by_stage;
    for (const TensorId id : traced) by_stage[id.stage] = declared_.pairs_of(id.stage).value_or(own);
    for (auto& [each, pairs] : by_stage) {
      const TensorId beside{stage.id.layer, each};
      const bool has_passed =
          traced.contains(beside) && evidence_.schema.order(beside) < evidence_.schema.order(stage.id);
      if (each == stage.id.stage || (is_first_guess && !has_passed)) pairs = other;
    }
    std::erase_if(by_stage, [own](const auto& each) { return each.second == own; });
    const bool is_everywhere =
        std::ranges::all_of(traced, [&](TensorId id) { return by_stage.contains(id.stage); });
    return [=, this](OwnLayout& layout) {
      if (layout.pairs != declared_.pairs || layout.pairs_by_stage != declared_.pairs_by_stage)
        return;  // An earlier tensor has made its guess.
      layout.pairs = is_everywhere ? std::optional(other) : std::nullopt;
      layout.pairs_by_stage = is_everywhere ? std::map<Stage, Pairs>() : by_stage;
    };
  }

  const Ranks& ranks_;
  const Evidence& evidence_;
  const OwnLayout& declared_;
};

}  // namespace

std::optional<OwnLayout> likelier_layout(const Ranks& ranks, const Evidence& evidence,
                                         const Judgement& judgement) {
  const LayoutSearch search(ranks, evidence);
  OwnLayout layout = ranks.mapping().layout;
  std::set<Stage> tried;
  for (const Comparison& each : judgement.comparisons) {
    const auto scene = judgement.scenes.find(each.id);
    if (!each.diverged() || scene == judgement.scenes.end() || !tried.insert(each.id.stage).second) continue;
    if (const LayoutChange change = search.find(scene->second, each.id)) change(layout);
    if (layout == ranks.mapping().layout) return std::nullopt;
  }
  return tried.empty() ? std::nullopt : std::optional(layout);
}

}  // namespace firstdiff
