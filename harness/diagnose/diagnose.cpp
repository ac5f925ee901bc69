#include "harness/diagnose/diagnose.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "harness/diagnose/trial.h"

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
    parts.push_back(stage.is_state() ? count_of(wrong.rowwise().any(), stage.axes[0])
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
void narrow_down(std::vector<Explanation>& found) {
  std::set<Cause> general;
  for (const auto& [special, wider] : kSpecialCases) {
    if (std::ranges::count(found, special, &Explanation::cause) > 0) general.insert(wider);
  }
  std::erase_if(found, [&](const Explanation& e) { return general.contains(e.cause); });

  const double best = std::ranges::min(found, {}, &Explanation::mean_square).mean_square;
  std::erase_if(found, [&](const Explanation& e) { return e.mean_square > 2 * best + 0.5; });
  const int merit = std::ranges::max(found, {}, &Explanation::merit).merit;
  std::erase_if(found, [&](const Explanation& e) { return e.merit < merit; });
  std::ranges::stable_sort(found, std::greater(), &Explanation::direct);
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
  if (first.test == Comparison::choice) return {Cause::unexplained, first.note};
  if (first.test == Comparison::bias) return {Cause::unexplained, "a steady bias: " + first.note};

  std::vector<Explanation> found = trial.explanations();
  // Many a wrong formula gives zeros, and so does a kernel that never ran.
  if (target.engine().isZero(0)) {
    std::erase_if(found, [](const Explanation& e) {
      return e.cause != Cause::state_not_written && e.cause != Cause::state_not_read;
    });
  }
  if (found.empty()) {
    if (target.engine().isZero(0)) return {Cause::unexplained, fmt::format("{} is all zeros", name)};
    const DType declared = c.arithmetics.of(first.id.stage).type;
    for (const DType type : {DType::bf16, DType::f16}) {
      if (type != declared && fits(type, target.engine()) && !fits(type, target.exact()) &&
          declared != DType::bf16 && trial.passes_as(type)) {
        return {Cause::precision,
                fmt::format("{0} is declared {1}, but every value of it fits {2}, and it is right for {2}",
                            name, info(declared).name, info(type).name)};
      }
    }
    return {Cause::unexplained,
            first.note.empty() ? fmt::format("no hypothesis explains {}", name) : first.note};
  }

  narrow_down(found);
  Diagnosis diagnosis;
  std::vector<std::string> messages;
  for (const Explanation& explanation : found) {
    if (std::ranges::count(diagnosis.candidates, explanation.cause) > 0) continue;
    diagnosis.candidates.push_back(explanation.cause);
    messages.push_back(fmt::format("{} ({})", explanation.message, name_of(explanation.cause)));
  }
  if (messages.size() == 1) return {found[0].cause, found[0].message};
  diagnosis.message = fmt::format("the taps cannot tell these apart: {}", fmt::join(messages, "; "));
  return diagnosis;
}

}  // namespace

Diagnosis diagnose(const Case& c, const Comparison& first) {
  const Trial trial(c, first.id);
  const Node& node = c.evidence->history()[first.node];
  Diagnosis diagnosis = find_cause(trial, c, first);
  diagnosis.extent = describe_extent(trial.target(), first, node.position + c.window.spans[0].first);
  const int rows = c.evidence->rows(first.node, first.id);
  if (trial.target().check.stage->kind == StageKind::cache && rows < node.length()) {
    diagnosis.message += fmt::format("; the cache has {} rows for {} tokens", rows, node.length());
  }
  return diagnosis;
}

}  // namespace firstdiff
