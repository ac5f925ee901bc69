#include "harness/diagnose/diagnose.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "harness/diagnose/suspects.h"
#include "harness/diagnose/trial.h"
#include "harness/diagnose/undeclared.h"
#include "harness/judge/sliding.h"

namespace firstdiff {
namespace {

using reference::Flags;

// Where both explain the data, the first is a special case of the second.
constexpr std::pair<Cause, Cause> kSpecialCases[]{
    {Cause::state_not_written, Cause::state_stale},  {Cause::state_not_written, Cause::state_leaked},
    {Cause::state_not_written, Cause::cache_offset}, {Cause::state_not_read, Cause::state_stale},
    {Cause::state_not_read, Cause::state_leaked},    {Cause::state_not_read, Cause::mask},
    {Cause::state_not_read, Cause::scale},           {Cause::state_stale, Cause::state_leaked},
    {Cause::state_stale, Cause::cache_offset},       {Cause::state_leaked, Cause::cache_offset},
    {Cause::state_not_read, Cause::term_dropped},
};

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

std::string describe_extent(const NodeRows& part, const Comparison& first, Index position) {
  const StageInfo& stage = *part.check.stage;
  Flags wrong = !(part.z().array().abs() <= kAlarm);
  if (first.test == Comparison::copy) wrong = part.engine().array() != part.exact().array();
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

// Leaves the explanations that the data cannot tell apart, best first.
void narrow_down(std::vector<Explanation>& found, Stage diverging) {
  std::set<Cause> general;
  for (const auto& [special, wider] : kSpecialCases) {
    if (std::ranges::count(found, special, &Explanation::cause) > 0) general.insert(wider);
  }
  std::erase_if(found, [&](const Explanation& e) { return general.contains(e.cause); });

  const double best = std::ranges::min(found, {}, &Explanation::mean_square).mean_square;
  std::erase_if(found, [&](const Explanation& e) { return e.mean_square > 2 * best + 0.5; });
  const int merit = std::ranges::max(found, {}, &Explanation::merit).merit;
  std::erase_if(found, [&](const Explanation& e) { return e.merit < merit; });
  // Of equals, those that are nearest to the diverging tensor are told first.
  std::ranges::stable_sort(found, std::greater(), [diverging](const Explanation& e) {
    return std::pair(e.site == Site(diverging), e.site && e.site->stage == diverging);
  });
}

// With two digits of its distance from 1.
std::string factor_text(double factor) {
  const double digits = std::clamp(2 - std::log10(std::abs(factor - 1)), 3.0, 9.0);
  return fmt::format("{:.{}g}", factor, static_cast<int>(std::ceil(digits)));
}

std::string message_of(const Explanation& e) {
  if (!e.factor) return e.message;
  if (e.factor->kind == Factor::varies) {
    return fmt::format("{} is off by a factor that is not constant: it goes from {} to {} over the rows",
                       e.message, factor_text(e.factor->least), factor_text(e.factor->most));
  }
  if (e.factor->kind == Factor::constant)
    return fmt::format("{} is off by a constant factor: scale {}", e.message, factor_text(e.factor->value));
  return fmt::format("{} is off by a factor of about {}, which may be a constant or a wrong sum of squares",
                     e.message, factor_text(e.factor->value));
}

// The best explanation at each operation, among those with this cause.
std::vector<const Explanation*> by_site(const std::vector<Explanation>& found, Cause cause) {
  std::vector<const Explanation*> best;
  for (const Explanation& e : found) {
    if (e.cause == cause && std::ranges::count(best, e.site, &Explanation::site) == 0) best.push_back(&e);
  }
  return best;
}

std::string message_of(const std::vector<const Explanation*>& sites) {
  std::vector<std::string> others;
  for (const Explanation* e : std::span(sites).subspan(1)) {
    const bool brief = e->factor && e->factor->kind == Factor::constant;
    others.push_back(brief ? fmt::format("{} times {}", e->message, factor_text(e->factor->value))
                           : message_of(*e));
  }
  if (others.empty()) return message_of(*sites[0]);
  return fmt::format("{}; or, fitting equally well: {}", message_of(*sites[0]), fmt::join(others, "; "));
}

Diagnosis diagnosis_of(const std::vector<Explanation>& found) {
  Diagnosis diagnosis;
  std::vector<std::string> messages;
  for (const Explanation& e : found) {
    if (std::ranges::count(diagnosis.candidates, e.cause) > 0) continue;
    diagnosis.candidates.push_back(e.cause);
    const bool is_repeated = !messages.empty() && messages.back().starts_with(message_of(e) + " (");
    messages.push_back(fmt::format("{} ({})", is_repeated ? "the same" : message_of(e), name_of(e.cause)));
  }
  diagnosis.site = found[0].site;
  if (messages.size() > 1) {
    diagnosis.message = fmt::format("the taps cannot tell these apart: {}", fmt::join(messages, "; "));
    return diagnosis;
  }

  const auto sites = by_site(found, found[0].cause);
  diagnosis.message = message_of(sites);
  for (const Explanation* e : sites) {
    if (sites.size() > 1) diagnosis.sites.push_back(e->site ? describe(*e->site) : "everywhere");
  }
  if (std::ranges::none_of(
          found, [](const Explanation& e) { return e.factor && e.factor->kind == Factor::unproven; })) {
    diagnosis.cause = found[0].cause;
    diagnosis.candidates.clear();
  }
  return diagnosis;
}

Diagnosis find_cause(const Trial& trial, const Case& c, const Comparison& first) {
  const NodeRows& target = trial.target();
  const std::string_view name = name_of(first.id.stage);
  if (const Index bad = target.engine().size() - target.engine().array().isFinite().count(); bad > 0) {
    return {Cause::non_finite,
            fmt::format("{} of the {} values of {} are NaN or infinite", bad, target.engine().size(), name)};
  }
  if (!target.exact().allFinite())
    return {Cause::non_finite, fmt::format("an input of {} is NaN or infinite", name)};
  if (first.test == Comparison::narrow) return {Cause::precision, first.note};
  if (first.test == Comparison::dropped) {
    if (c.evidence->history()[first.node].kind != Node::eval) return {Cause::unexplained, first.note};
    return {Cause::mask, fmt::format("the sliding window is at least {} too short: {}",
                                     lacking_rows(*c.evidence, first.node, *target.check.stage), first.note)};
  }
  if (first.test == Comparison::choice) {
    const std::vector<Explanation> found = trial.explanations_of_choice();
    const auto differs = [&](const Explanation& e) { return e.cause != found[0].cause; };
    if (found.empty() || std::ranges::any_of(found, differs)) return {Cause::unexplained, first.note};
    return {found[0].cause, fmt::format("{}: {}", found[0].message, first.note)};
  }
  if (first.test == Comparison::bias) return {Cause::unexplained, "a steady bias: " + first.note};

  std::vector<Explanation> found = trial.explanations();
  // Many a wrong formula gives zeros, and so does a kernel that never ran.
  if (target.engine().isZero(0)) {
    std::erase_if(found, [](const Explanation& e) {
      return e.cause != Cause::state_not_written && e.cause != Cause::state_not_read;
    });
  }
  const auto varies = [](const Explanation& e) { return e.factor && e.factor->kind == Factor::varies; };
  if (!std::ranges::all_of(found, varies)) {
    std::erase_if(found, varies);
    narrow_down(found, first.id.stage);
    return diagnosis_of(found);
  }

  if (target.engine().isZero(0)) return {Cause::unexplained, fmt::format("{} is all zeros", name)};
  auto undeclared = undeclared_quantisation(trial);
  if (!undeclared || undeclared->cause == Cause::unexplained) {
    auto other = undeclared_arithmetic(trial, c.arithmetics.of(first.id.stage),
                                       inputs_are_tapped(*c.evidence, first.node, first.id));
    if (other) undeclared = std::move(other);
  }
  if (undeclared && (found.empty() || undeclared->cause != Cause::unexplained)) return *std::move(undeclared);
  if (!found.empty()) {
    narrow_down(found, first.id.stage);
    return {Cause::unexplained, message_of(found[0])};
  }
  return {Cause::unexplained,
          first.note.empty() ? fmt::format("no hypothesis explains {}", name) : first.note};
}

}  // namespace

Diagnosis diagnose(const Case& c, const Comparison& first) {
  const Trial trial(c, first.id);
  const Node& node = c.evidence->history()[first.node];
  Diagnosis diagnosis = find_cause(trial, c, first);
  diagnosis.extent = describe_extent(trial.target(), first, node.position + c.window.spans[0].first);
  diagnosis.source =
      c.evidence->model.source_of(first.node, first.id.layer, diagnosis.site.value_or(first.id.stage));
  const int rows = c.evidence->rows(first.node, first.id);
  const StageInfo& stage = *trial.target().check.stage;
  const bool is_short =
      stage.reach > 0 ? lacking_rows(*c.evidence, first.node, stage) > 0 : rows < node.length();
  if (stage.kind == StageKind::cache && is_short && first.test != Comparison::dropped) {
    diagnosis.message += fmt::format("; the cache has {} rows for {} tokens", rows, node.length());
  }
  return diagnosis;
}

}  // namespace firstdiff
