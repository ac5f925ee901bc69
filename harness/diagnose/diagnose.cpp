#include "harness/diagnose/diagnose.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/text.h"
#include "harness/diagnose/padding.h"
#include "harness/diagnose/search.h"
#include "harness/diagnose/subtle.h"
#include "harness/diagnose/suspects.h"
#include "harness/diagnose/undeclared.h"
#include "harness/judge/pooled.h"
#include "harness/judge/sliding.h"

namespace firstdiff {
namespace {

// Where both explain the data, the first is a special case of the second.
constexpr std::pair<Cause, Cause> kSpecialCases[]{
    {Cause::state_not_written, Cause::state_stale},  {Cause::state_not_written, Cause::state_leaked},
    {Cause::state_not_written, Cause::cache_offset}, {Cause::state_not_read, Cause::state_stale},
    {Cause::state_not_read, Cause::state_leaked},    {Cause::state_not_read, Cause::mask},
    {Cause::state_not_read, Cause::scale},           {Cause::state_stale, Cause::state_leaked},
    {Cause::state_stale, Cause::cache_offset},       {Cause::state_leaked, Cause::cache_offset},
    {Cause::state_not_read, Cause::term_dropped},    {Cause::wrong_weight, Cause::layout},
};

std::string describe_wrong(const NodeRows& part, const Comparison& first, Index position) {
  if (first.test == Comparison::copy)
    return describe_extent(part, part.engine().array() != part.exact().array(), position);
  return describe_extent(part, !(part.z().array().abs() <= kAlarm), position);
}

// Leaves the explanations that the data cannot tell apart, best first.
void narrow_down(std::vector<Explanation>& found, Stage diverging) {
  // Pads fit only where they account for the whole pattern of right and wrong steps.
  if (std::ranges::count(found, Cause::padding, &Explanation::cause) > 0)
    std::erase_if(found, [](const Explanation& e) { return e.cause != Cause::padding; });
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

std::string what_is_wrong(const Explanation& e) {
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

std::string message_of(const Explanation& e) { return what_is_wrong(e) + e.suffix; }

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
  diagnosis.layers = found[0].layers;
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

// Each step is within noise, so no rival can be told by the usual tests. But a cut foretells the very bits.
Diagnosis cause_of_bias(const Trial& trial, const Comparison& first) {
  constexpr double kForetold = 0.5;  // of the squared error
  const double left = trial.misfit_of([&](Site site, Rival::Subject subject) {
    auto* written = reference::as<reference::StateWritten>(subject);
    if (written && site.stage == first.id.stage) cut_to_bf16(reference::elements(written->value));
  });
  if (left < kForetold) return {Cause::precision, "the state is cut to bf16, not rounded: " + first.note};
  return {Cause::unexplained, "a steady bias: " + first.note};
}

Diagnosis find_cause(const Trial& trial, const Case& c, const Comparison& first, Effort effort) {
  const NodeRows& target = trial.target();
  const std::string_view name = name_of(first.id.stage);
  if (const Index bad = target.engine().size() - target.engine().array().isFinite().count(); bad > 0) {
    return {Cause::non_finite, fmt::format("{} of the {} values of {} {} NaN or infinite", bad,
                                           target.engine().size(), name, bad == 1 ? "is" : "are")};
  }
  if (!target.exact().allFinite())
    return {Cause::non_finite, fmt::format("an input of {} is NaN or infinite", name)};
  if (first.test == Comparison::narrow) return {Cause::precision, first.note};
  const int lacking = lacking_rows(*c.evidence, first.node, *target.check.stage);
  if (first.test == Comparison::dropped) {
    if (c.evidence->history()[first.node].kind != Node::eval) return {Cause::unexplained, first.note};
    return {Cause::mask, fmt::format("the sliding window is at least {} too short: {}", lacking, first.note)};
  }
  if (lacking > 0 && c.evidence->rows(first.node, first.id) == 0 &&
      c.evidence->rows(c.evidence->history()[first.node].parent, first.id) > 0)
    return {Cause::mask,
            fmt::format("{} has been trimmed of all its rows, though the next token sees {}", name, lacking)};
  if (first.test == Comparison::choice) {
    std::vector<Explanation> found = trial.explanations_of_choice(false);
    if (found.empty() && effort != Effort::usual) found = trial.explanations_of_choice(true);
    const auto differs = [&](const Explanation& e) { return e.cause != found[0].cause; };
    if (found.empty() || std::ranges::any_of(found, differs)) return {Cause::unexplained, first.note};
    return {found[0].cause, fmt::format("{}: {}", found[0].message, first.note)};
  }
  if (first.test == Comparison::bias) return cause_of_bias(trial, first);

  if (first.test == Comparison::pooled) {
    const std::vector<Explanation> found = explain_leaning(c, first, effort);
    Diagnosis diagnosis = found.empty() ? Diagnosis{.message = fmt::format("no hypothesis explains {}", name)}
                                        : diagnosis_of(found);
    diagnosis.message += "; " + first.note;
    return diagnosis;
  }

  const auto conclude = [&](std::vector<Explanation> found) {
    narrow_down(found, first.id.stage);
    Diagnosis diagnosis = diagnosis_of(found);
    if (diagnosis.cause == Cause::padding || !lies_in_the_pads(trial, found[0].cause)) return diagnosis;
    return Diagnosis{Cause::padding,
                     fmt::format("only the batch's padded pieces are wrong, and there it looks as if {}",
                                 message_of(found[0]))};
  };
  Search search(trial, effort);
  std::vector<Explanation> found = search.usual();
  // Many a wrong formula gives zeros, and so does a kernel that never ran.
  if (target.engine().isZero(0)) {
    std::erase_if(found, [](const Explanation& e) {
      return e.cause != Cause::state_not_written && e.cause != Cause::state_not_read &&
             e.cause != Cause::padding;
    });
    return found.empty() ? Diagnosis{Cause::unexplained, fmt::format("{} is all zeros", name)}
                         : conclude(found);
  }
  if (!std::ranges::all_of(found, &Explanation::varies)) {
    std::erase_if(found, std::mem_fn(&Explanation::varies));
    std::vector<Explanation> better = search.better_than(found);
    return conclude(better.empty() ? std::move(found) : std::move(better));
  }

  auto undeclared = undeclared_quantisation(trial);
  if (!undeclared || undeclared->cause == Cause::unexplained) {
    auto other = undeclared_arithmetic(trial, c.arithmetics.of(first.id.stage),
                                       inputs_are_tapped(*c.evidence, first.node, first.id));
    if (other) undeclared = std::move(other);
  }
  // Behind untapped products, many an error looks like a quantiser's. A formula that fits it is the better
  // evidence.
  const bool is_marked = undeclared && undeclared->cause != Cause::unexplained;
  if (is_marked && inputs_are_tapped(*c.evidence, first.node, first.id)) return *std::move(undeclared);
  std::vector<Explanation> further = search.further();
  if (is_marked && std::ranges::all_of(further, [](const Explanation& e) {
        return e.cause == Cause::precision || e.is_fitted || e.is_loose;
      }))
    return *std::move(undeclared);
  if (!further.empty()) return conclude(std::move(further));
  if (auto pads = padding_by_its_marks(trial)) return *std::move(pads);
  if (std::vector<Explanation> last = search.last_resorts(); !last.empty()) return conclude(std::move(last));
  if (undeclared && found.empty()) return *std::move(undeclared);
  if (!found.empty()) {
    narrow_down(found, first.id.stage);
    return {Cause::unexplained, message_of(found[0])};
  }
  return {Cause::unexplained,
          first.note.empty() ? fmt::format("no hypothesis explains {}", name) : first.note};
}

// Each rival costs a pass over the whole cache for every row. So in a long context, only a few rows are kept,
// from the first that is wrong.
std::optional<Case> narrowed(const Case& c, const Comparison& first) {
  constexpr int kRows = 16;
  const Evidence& evidence = *c.evidence;
  const Span& span = c.window.spans[0];
  if (c.window.part != Window::layer || evidence.model.is_lazy() || !c.window.last_only.empty() ||
      span.rows <= kRows || span.length(evidence.history()) <= reference::kLongCache ||
      first.row.value_or(-1) < span.first)
    return {};
  const auto stages = evidence.schema.layer(c.window.index);
  if (std::ranges::count(stages, StageKind::cache, &StageInfo::kind) == 0) return {};

  const int parent = evidence.history()[span.node].parent, start = first.row.value();
  const auto rows = [&](int from, int end, const States& states, int of_node) {
    Scene scene{c.window, {c.inputs[0]}};
    scene.window.spans = {{span.node, from, end - from}};
    for (const auto& [key, state] : states) {
      if (key.first == of_node) scene.states[{parent, key.second}] = state;
    }
    return Case(evidence, std::move(scene));
  };
  const int end = std::min(span.end(), start + kRows);
  if (start == span.first) return rows(start, end, c.states, parent);
  if (std::ranges::all_of(stages, [&](const StageInfo& stage) {
        return !stage.is_state() || is_whole_cache(evidence, span.node, stage);
      }))
    return rows(start, end, {}, parent);
  return rows(start, end, replay(rows(span.first, start, c.states, parent), {.unchecked = true}).states,
              span.node);
}

Diagnosis diagnose_as_it_is(const Case& c, const Comparison& first, Effort effort) {
  const Trial trial(c, first.id);
  const Node& node = c.evidence->history()[first.node];
  Diagnosis diagnosis = find_cause(trial, c, first, effort);
  diagnosis.extent = describe_wrong(trial.target(), first, node.position + c.window.spans[0].first);
  if (first.row && c.window.spans[0].is_piece(c.evidence->history()))
    diagnosis.extent =
        fmt::format("first at position {}; then {}", node.position + *first.row, diagnosis.extent);
  Site site = diagnosis.site.value_or(first.id.stage);
  if (site.part == kAsRead || !c.evidence->schema.find(TensorId{first.id.layer, site.stage}))
    site = first.id.stage;
  diagnosis.source = c.evidence->model.source_of(first.node, first.id.layer, site);
  const int rows = c.evidence->rows(first.node, first.id);
  const StageInfo& stage = *trial.target().check.stage;
  const bool is_short =
      stage.reach > 0 ? lacking_rows(*c.evidence, first.node, stage) > 0 : rows < node.length();
  if (stage.kind == StageKind::cache && is_short && first.test != Comparison::dropped) {
    diagnosis.message +=
        fmt::format("; the cache has {} for {}", counted(rows, "row"), counted(node.length(), "token"));
  }
  return diagnosis;
}

Diagnosis diagnose_narrowly_first(const Case& c, const Comparison& first, Effort effort) {
  constexpr int kLongestRetried = 2048;  // positions
  const std::optional<Case> few_rows = narrowed(c, first);
  Diagnosis diagnosis = diagnose_as_it_is(few_rows ? *few_rows : c, first, effort);
  // A mistake may involve the step's other tokens, even later ones.
  const Span& span = c.window.spans[0];
  const History& history = c.evidence->history();
  const bool has_more =
      span.length(history) <= kLongestRetried && (c.whole_step || (few_rows && !span.is_piece(history)));
  if (diagnosis.cause != Cause::unexplained || !has_more || effort != Effort::full) return diagnosis;
  Diagnosis of_whole = diagnose_as_it_is(c.whole_step ? Case(*c.evidence, *c.whole_step) : c, first, effort);
  return of_whole.cause == Cause::unexplained ? diagnosis : of_whole;
}

}  // namespace

// The verdict stands without a cause, so a rival that does not fit an unusual model must not cost it.
Diagnosis diagnose(const Case& c, const Comparison& first, Effort effort) {
  try {
    return diagnose_narrowly_first(c, first, effort);
  } catch (const std::logic_error& error) {
    return {Cause::undiagnosed,
            fmt::format("the search for a cause failed, by a fault of firstdiff's: {}", error.what())};
  }
}

}  // namespace firstdiff
