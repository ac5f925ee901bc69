#include "harness/diagnose/survey.h"

#include <set>

namespace firstdiff {
namespace {

using namespace reference;

// The stages of a block that a tensor is computed from, as far back as the taps.
struct Lineage {
  Lineage(const Case& c, int node, TensorId id) {
    const Schema& schema = c.evidence->schema;
    for (std::vector<TensorId> open{id}; !open.empty();) {
      const StageInfo& stage = schema.at(open.back());
      open.pop_back();
      if (!computed.insert(stage.id.stage).second) continue;
      for (const TensorId input : stage.inputs) {
        if (input.layer != id.layer) continue;
        const bool is_state = schema.at(input).is_state();
        if (is_state ? c.evidence->has(node, input) : c.has_every_row(input.stage)) {
          read.insert(input.stage);
        } else {
          open.push_back(input);
        }
      }
    }
    // A running state is made by the operations of the stage that reads it, from the state before.
    const StageInfo& target = schema.at(id);
    if (target.is_state()) read.insert(id.stage);
    if (target.kind != StageKind::accumulated) return;
    for (const StageInfo& stage : schema.layer(id.layer)) {
      if (std::ranges::count(stage.inputs, id) > 0) inside.insert(stage.id.stage);
    }
  }

  bool has(Site site, Edits::Subject subject) const {
    if (site.part == kAsRead) return read.contains(site.stage);
    return computed.contains(site.stage) || (inside.contains(site.stage) && !site.part.empty()) ||
           (read.contains(site.stage) && as<StateRead>(subject));
  }

  std::set<Stage> computed, read, inside;
};

class CallLog {
 public:
  void add(Site site, Edits::Subject subject) {
    auto found = std::ranges::find(all, site, &Call::site);
    Call& op = found != all.end() ? *found : all.emplace_back(Call{site});
    std::visit([&](const auto* each) { note(op, *each); }, subject);
  }

  std::vector<Call> all;

 private:
  void note(Call& op, const Result& result) {
    if (result.value.size() == 0) return;
    op.least = std::fmin(op.least, result.value.minCoeff());
    op.most = std::fmax(op.most, result.value.maxCoeff());
    if (op.value.size() > 0) return;
    op.input = result.input;
    op.value = result.value;
    const auto scores = std::ranges::find(all, last_softmax_, &Call::site);
    if (scores != all.end() && &*scores != &op && scores->value.size() == op.value.size())
      op.scores = scores->site;
    last_softmax_.reset();
  }
  void note(Call& op, const Softmax& softmax) {
    op.softmax = std::max<Index>(op.softmax, std::ssize(softmax.scores));
    last_softmax_ = op.site;
  }
  void note(Call& op, const Product& product) {
    if (op.linear) return;
    op.linear = product.linear;
    op.factor = product.input;
  }
  void note(Call& op, const Constant& constant) {
    if (constant.kind == Constant::cap) op.cap = constant.value;
    op.has_factor |= constant.kind == Constant::factor;
  }
  void note(Call& op, const Lookup& lookup) { op.table = lookup.table; }
  void note(Call& op, const Normalisation& norm) { op.norm = norm; }
  void note(Call& op, const Rotation& rotation) { op.rotation = rotation; }
  void note(Call& op, Activation function) { op.function = function; }
  void note(Call& op, const Terms&) { op.is_sum = true; }
  void note(Call& op, const Decay&) { op.is_decay = true; }
  void note(Call& op, const StateRead&) { op.is_read = true; }
  void note(Call& op, const StateWritten&) { op.is_written = true; }
  template <class Other>
  void note(Call&, const Other&) {}

  std::optional<Site> last_softmax_;
};

std::vector<Rival> further_rivals(const Case& whole, const NodeRows& target, std::span<const Call> operations,
                                  const std::optional<Rotation>& rotation) {
  Rivals rivals(whole, target);
  for (const Call& op : operations) {
    // What may be wrong with a value that is not traced may as well be wrong with how a traced one is read.
    if (Matrix value = op.value; op.site.part == kAsRead) {
      const size_t first = rivals.all.size();
      propose(rivals, op.site, Result{value, op.input});
      if (rotation && !rotation->frequencies.empty() && rivals.stage(op.site).role != Role::rotation)
        propose_stray_rotation(rivals, op.site, *rotation);
      for (Rival& rival : std::span(rivals.all).subspan(first)) {
        rival.is_argument = rival.fitted && std::ranges::any_of(operations, [](const Call& each) {
                              return each.function.has_value();
                            });
      }
      // To a norm, a factor on its input is the same as another ε.
      const bool is_normalised = std::ranges::any_of(operations, [&](const Call& later) {
        return later.norm && std::ranges::equal(elements(later.input), elements(op.value));
      });
      if (is_normalised)
        rivals.all.erase(
            std::find_if(rivals.all.begin() + first, rivals.all.end(), std::mem_fn(&Rival::fitted)));
    }
    if (op.norm) propose_other_norms(rivals, op);
    if (op.rotation && !op.rotation->frequencies.empty()) propose_other_rotations(rivals, op);
    propose_operands(rivals, op);
    propose_formulas(rivals, op);
    propose_partial_sums(rivals, op);
  }
  propose_other_weights(rivals, operations);
  propose_other_states(rivals, operations);
  propose_carries(rivals, operations);
  return std::move(rivals.all);
}

}  // namespace

Survey survey(const Case& first_span, const Case& whole, const NodeRows& target, Stage stage,
              Survey::Part part) {
  const bool further = part != Survey::only_usual;
  Rivals rivals(whole, target);
  const Schema& schema = whole.evidence->schema;
  const TensorId id{whole.window.index, stage};
  const bool is_lazy = whole.evidence->model.is_lazy();
  const Lineage lineage(whole, target.node, id);
  CallLog log;
  std::set<std::pair<Site, size_t>> seen;
  std::map<Site, Normalisation> norms;
  std::optional<Rotation> rotation;
  std::vector<Site> results;
  std::set<Site> arguments;  // of activations, which follow them at once

  const auto reaches_target = [&](Site site, const Edits::Subject& subject) {
    if (site.part == kAsRead) return false;
    if (site.stage == id.stage || schema.at({id.layer, site.stage}).is_state()) return true;
    if (is_lazy && !site.part.empty()) return true;
    if (schema.order({id.layer, site.stage}) > schema.order(id)) return false;
    // The engine's value replaces a traced result, but a head map also steers the state.
    return !site.part.empty() || !whole.has_every_row(site.stage) ||
           std::holds_alternative<HeadMap*>(subject);
  };
  const auto visit = [&](Site site, Edits::Subject subject, const LaneView&) {
    if (auto* const* found = std::get_if<Rotation*>(&subject)) rotation = **found;
    if (further && (lineage.has(site, subject) || (is_lazy && reaches_target(site, subject))))
      log.add(site, subject);
    if (part == Survey::only_further || !reaches_target(site, subject) ||
        !seen.emplace(site, subject.index()).second)
      return;
    std::visit(
        [&](const auto* operation) {
          if constexpr (requires { propose(rivals, site, *operation); }) propose(rivals, site, *operation);
        },
        subject);
    if (as<Activation>(subject) && !results.empty()) {
      // A bias comes just before the sum that it is a term of.
      const bool is_sum =
          seen.contains({results.back(), Edits::Subject(static_cast<Terms*>(nullptr)).index()});
      for (const Site argument : std::span(results).last(is_sum && results.size() > 1 ? 2 : 1)) {
        if (!argument.part.empty()) arguments.insert(argument);
      }
    }
    if (auto* const* norm = std::get_if<Normalisation*>(&subject)) norms[site] = **norm;
    if (auto* const* result = std::get_if<Result*>(&subject)) {
      results.push_back(site);
      if (norms.contains(site)) propose_norm_axes(rivals, site, norms[site], (*result)->input);
    }
  };
  replay(first_span, {.lanes = 0, .edit = visit, .only = id.stage});
  for (Rival& rival : rivals.all) {
    if (rival.fitted && !rival.tell && norms.contains(*rival.site))
      rival.norm_group = norms[*rival.site].group;
    rival.is_argument = rival.fitted && arguments.contains(*rival.site);
  }
  if (rotation && !rotation->frequencies.empty()) {
    for (const Site site : results) {
      if (rivals.stage(site).role != Role::rotation) propose_stray_rotation(rivals, site, *rotation);
    }
  }
  return {std::move(rivals.all),
          further ? further_rivals(whole, target, log.all, rotation) : std::vector<Rival>()};
}

}  // namespace firstdiff
