#include "harness/report/part_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace firstdiff {
namespace {

constexpr size_t kMostStepRuns = 6, kMostRegions = 4;  // so that the text fits one line of a report

std::string run_text(std::string_view noun, Ranges::Run run) {
  return run.second == run.first + 1 ? fmt::format("{} {}", noun, run.first)
                                     : fmt::format("{}s {} to {}", noun, run.first, run.second - 1);
}

std::string blocks_text(const Ranges& blocks, int layers) {
  if (blocks == Ranges(0, layers + 2)) return "every layer";
  std::vector<int> numbers;
  for (int layer = 0; layer < layers; ++layer) {
    if (blocks.contains(layer + 1)) numbers.push_back(layer);
  }
  std::vector<std::string> items;
  if (blocks.contains(0)) items.emplace_back("the embedding");
  if (!numbers.empty()) items.push_back(numbered("layer", numbers));
  if (blocks.contains(layers + 1)) items.emplace_back("the head");
  return fmt::format("{}", fmt::join(items, " and "));
}

// With the items past `most` only counted.
std::string shortened(std::vector<std::string> items, size_t most, std::string_view separator) {
  if (const size_t count = items.size(); count > most) {
    items.resize(most);
    items.push_back(fmt::format("and {} more, which the JSON report lists", count - most));
  }
  return fmt::format("{}", fmt::join(items, separator));
}

std::string steps_text(const Region& region, bool names_sequences) {
  if (region.has_every_step) return "every step";
  std::vector<std::string> items;
  for (const StepRun& run : region.runs) {
    const bool has_tokens = run.positions.second > run.positions.first;
    items.push_back(fmt::format("{} ({}{})", run_text("step", run.steps),
                                names_sequences ? fmt::format("sequence {}, ", run.seq) : "",
                                has_tokens ? run_text("position", run.positions) : "no tokens"));
  }
  return shortened(std::move(items), kMostStepRuns, ", ");
}

}  // namespace

std::string describe(const JudgedPart& part, const CellsByBlock& cells) {
  const bool names_sequences = std::ranges::any_of(part.pieces, &JudgedPart::Piece::seq);
  std::vector<std::string> items;
  for (const Region& region : part.regions(cells))
    items.push_back(blocks_text(region.blocks, part.layers()) + " in " + steps_text(region, names_sequences));
  return items.empty() ? "nothing" : shortened(std::move(items), kMostRegions, "; ");
}

Facts part_facts(const ScenarioResult& result) {
  if (!result.part) return {};
  const JudgedPart& part = *result.part;
  std::string judged = describe(part, part.judged);
  if (!part.share.empty()) judged += ", as part " + part.share;
  if (part.reports > 0)
    judged += fmt::format(", merged from {} part{}", part.reports, part.reports > 1 ? "s" : "");
  Facts facts{{"judged", judged}};
  if (!part.is_whole()) facts.push_back({"omitted", describe(part, part.omitted())});
  if (!part.replayed.empty()) facts.push_back({"slow", part.replayed});
  return facts;
}

bool may_follow_unjudged(const ScenarioResult& result, const Finding& finding) {
  if (!result.part) return false;
  const int layers = result.part->layers();
  return result.part->omits_up_to(finding.step,
                                  finding.tensor ? block_of(*finding.tensor, layers) : layers + 1);
}

}  // namespace firstdiff
