#include "harness/jobs/parts.h"

#include <fmt/format.h>

#include <charconv>

#include "core/error.h"
#include "core/text.h"
#include "harness/jobs/part_costs.h"
#include "harness/runner/capture.h"

namespace firstdiff {
namespace {

void parse_share(const std::string& text, PartChoice& choice) {
  const char* end = text.data() + text.size();
  const char* next = std::from_chars(text.data(), end, choice.share).ptr;
  if (next != end && *next == '/') next = std::from_chars(next + 1, end, choice.shares).ptr;
  if (next != end || choice.share < 1 || choice.share > choice.shares)
    throw InputError("--part", quote(text) + " is not I/N, such as 2/4, with I from 1 to N");
}

// The highest number that a choice names. An open end names none.
int highest_named(const Ranges& chosen) {
  const auto [first, end] = chosen.runs().back();
  return end == Ranges::kNoEnd ? first : end - 1;
}

void require_in_trace(const Evidence& evidence, const PartChoice& choice) {
  const TraceHeader& header = evidence.trace.header();
  require_steps(choice.steps, header.steps, header.scenario);
  if (!choice.layers.empty() && highest_named(choice.layers) >= evidence.schema.layers()) {
    throw InputError("--layers", fmt::format("this model has no layer {}; its {} layers count from 0",
                                             highest_named(choice.layers), evidence.schema.layers()));
  }
  if (choice.positions.empty() || header.is_partial()) return;
  int longest = 0;
  for (const Node& node : evidence.history().nodes()) longest = std::max(longest, node.length());
  if (highest_named(choice.positions) >= longest) {
    throw InputError("--positions",
                     fmt::format("no sequence has position {}; the longest has {}, counted from 0",
                                 highest_named(choice.positions), counted(longest, "token")));
  }
}

// From the first chosen row to the last, widened to the grain. A node without rows goes with the token
// before it.
std::optional<RowRange> rows_at(const Node& node, const Ranges& positions, int grain) {
  if (node.rows() == 0)
    return positions.contains(std::max(0, node.position - 1)) ? std::optional(RowRange()) : std::nullopt;
  const Ranges own = positions.within(node.position, node.length());
  if (own.empty()) return std::nullopt;
  const int64_t last_grain = (own.end() - 1 - node.position) / grain;
  return RowRange{(own.first() - node.position) / grain * grain,
                  static_cast<int>(std::min<int64_t>(node.rows(), (last_grain + 1) * grain))};
}

Selection selection_of(const Evidence& evidence, const PartChoice& choice) {
  const History& history = evidence.history();
  const int layers = evidence.schema.layers(), grain = row_grain(evidence);
  const Ranges positions = choice.positions.empty() ? Ranges(0, Ranges::kNoEnd) : choice.positions;
  const std::vector<int> starts =
      choice.last > 0 ? where_last_tokens_start(history, choice.last) : std::vector<int>(history.size());
  const auto allows = [](const Ranges& chosen, int number) {
    return chosen.empty() || chosen.contains(number);
  };
  Selection selection{RowsByNode(history.size())};
  for (int n = 0; n < history.size(); ++n) {
    const Node& node = history[n];
    if (allows(choice.steps, node.step) && allows(evidence.trace.header().kept_steps, node.step))
      selection.rows[n] = rows_at(node, positions.within(starts[n], Ranges::kNoEnd), grain);
  }
  for (int block = 0; block < layers + 2; ++block)
    selection.blocks.push_back(allows(choice.layers, std::max(0, std::min(block, layers) - 1)));
  return selection;
}

void require_something(const Evidence& evidence, const Selection& selection) {
  const TraceHeader& header = evidence.trace.header();
  if (header.is_partial() || selection.rows != RowsByNode(selection.rows.size())) return;
  throw InputError(evidence.trace.file(),
                   header.kept_steps.empty()
                       ? "the chosen steps and positions leave nothing of it to judge"
                       : fmt::format("it was recorded with only steps {}, and the chosen steps and positions "
                                     "leave nothing of those to judge",
                                     header.kept_steps.text()));
}

}  // namespace

PartChoice parse_part_choice(const std::optional<std::string>& steps,
                             const std::optional<std::string>& positions,
                             const std::optional<std::string>& layers, std::optional<int> last,
                             const std::optional<std::string>& part) {
  PartChoice choice{.last = parse_last(last)};
  if (steps) choice.steps = Ranges::parse(*steps, "step", "--steps");
  if (positions) choice.positions = Ranges::parse(*positions, "position", "--positions");
  if (layers) choice.layers = Ranges::parse(*layers, "layer", "--layers");
  if (part) parse_share(*part, choice);
  return choice;
}

std::optional<ChosenPart> choose_part(const Evidence& evidence, const PartChoice& choice) {
  if (choice == PartChoice() && evidence.trace.header().kept_steps.empty()) return std::nullopt;
  require_in_trace(evidence, choice);
  ChosenPart chosen{selection_of(evidence, {}), selection_of(evidence, choice)};
  require_something(evidence, chosen.asked);
  chosen.judged =
      choice.shares > 0 ? share_of(evidence, chosen.asked, choice.share - 1, choice.shares) : chosen.asked;

  JudgedPart& part = chosen.part;
  for (const Node& node : evidence.history().nodes())
    part.pieces.push_back({node.event, node.step, node.seq, node.position, node.rows(), part.cells()});
  part.judged = cells_of(part, chosen.judged);
  if (choice.shares > 0) part.share = fmt::format("{}/{}", choice.share, choice.shares);
  part.replayed = costly_replay(evidence, chosen.judged);
  return chosen;
}

CellsByBlock cells_of(const JudgedPart& part, const Selection& selection) {
  Ranges cells;
  for (size_t n = 0; n < part.pieces.size(); ++n) {
    if (const auto& rows = selection.rows[n])
      cells.add(part.pieces[n].cell + rows->first, part.pieces[n].cell + std::max(rows->end, 1));
  }
  CellsByBlock all;
  for (const bool is_chosen : selection.blocks) all.push_back(is_chosen ? cells : Ranges());
  return all;
}

}  // namespace firstdiff
