#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "harness/compare/weights.h"
#include "harness/report/json.h"
#include "harness/result/measure.h"

namespace firstdiff {
namespace {

using WeightsJson = nlohmann::ordered_json;

template <class Value>
WeightsJson only_if(bool known, const Value& value) {
  return known ? WeightsJson(value) : WeightsJson();
}

WeightsJson wrong_json(const WrongWeight& w) {
  return {{"name", w.name},
          {"layer", only_if(w.layer != kNoLayer, w.layer)},
          {"stage", only_if(w.stage.has_value(), name_of(w.stage.value_or(Stage::embed)))},
          {"score", only_if(w.score.has_value(), w.score.value_or(0))},
          {"cause", w.cause},
          {"message", w.message},
          {"name_in_a", only_if(!w.in_a.empty(), w.in_a)},
          {"name_in_b", only_if(!w.in_b.empty(), w.in_b)}};
}

WeightsJson quantised_json(const QuantisedWeight& w) {
  return {{"name", w.name},
          {"layer", only_if(w.layer != kNoLayer, w.layer)},
          {"format_a", w.format_a},
          {"format_b", w.format_b},
          {"elements", w.elements},
          {"relative_l2", w.gap.relative_l2},
          {"max_abs", w.gap.max_abs},
          {"score", w.gap.score},
          {"worst_part", only_if(!w.gap.worst_part.empty(), w.gap.worst_part)},
          {"rounding", name_of(w.gap.rounding)},
          {"doubtful", w.gap.doubtful},
          {"too_small", w.gap.too_small}};
}

std::string in_percent(double share) { return three_digits(100 * share) + " %"; }

// A line for each format, with its median and its greatest loss.
Facts format_facts(const WeightsReport& report) {
  std::map<std::string, std::vector<const QuantisedWeight*>> by_format;
  for (const QuantisedWeight& w : report.quantised) {
    if (!std::isnan(w.gap.relative_l2))
      by_format[fmt::format("{} to {}", w.format_a, w.format_b)].push_back(&w);
  }
  Facts facts;
  for (auto& [formats, all] : by_format) {
    std::ranges::stable_sort(all, {}, [](const QuantisedWeight* w) { return w->gap.relative_l2; });
    std::string text =
        fmt::format("{}: {} in ", formats, in_percent(all[(all.size() - 1) / 2]->gap.relative_l2));
    if (all.size() > 1)
      text += fmt::format("the median of {} tensors, and {} in ", all.size(),
                          in_percent(all.back()->gap.relative_l2));
    facts.push_back({"loss", text + all.back()->name});
  }
  return facts;
}

// The operation and the role of a matrix, such as "attention" and "q". All routed experts have the same.
std::pair<std::string, std::string> heading_of(const QuantisedWeight& w) {
  std::string name = w.name.substr(w.layer == kNoLayer ? 0 : fmt::format("layers.{}.", w.layer).size());
  if (name.ends_with(".weight")) name.resize(name.rfind('.'));
  const size_t first = name.find('.'), last = name.rfind('.');
  if (first == std::string::npos) return {"", name};
  const bool is_numbered = last > first && name.find_first_not_of("0123456789", first + 1) == last;
  return {name.substr(0, is_numbered ? first : last), name.substr(last + 1)};
}

// Each tensor's loss: a row for each layer, and a column for each kind of matrix.
std::string loss_table(const WeightsReport& report) {
  std::vector<std::pair<std::string, std::string>> headings;
  std::map<int, std::map<size_t, double>> layers;
  bool is_shared = false;  // some cell stands for several experts
  for (const QuantisedWeight& w : report.quantised) {
    const auto heading = heading_of(w);
    const auto column = static_cast<size_t>(std::ranges::find(headings, heading) - headings.begin());
    if (column == headings.size()) headings.push_back(heading);
    const auto [cell, is_new] = layers[w.layer].try_emplace(column, w.gap.relative_l2);
    if (is_worse(w.gap.relative_l2, cell->second)) cell->second = w.gap.relative_l2;
    is_shared = is_shared || !is_new;
  }
  if (layers.empty()) return "";
  std::vector<std::string> lines{"", "layer"};
  for (const auto& [layer, cells] : layers) lines.push_back(layer == kNoLayer ? "-" : std::to_string(layer));
  for (size_t column = 0; column < headings.size(); ++column) {
    const auto& [operation, role] = headings[column];
    const bool is_first = column == 0 || operation != headings[column - 1].first;
    size_t start = 0;
    for (size_t i = is_first ? 0 : 1; i < lines.size(); ++i) start = std::max(start, lines[i].size() + 2);
    const auto put = [&](std::string& line, const std::string& text) {
      line = fmt::format("{:<{}}{}", line, start, text);
    };
    if (is_first && !operation.empty()) put(lines[0], operation);
    put(lines[1], role);
    auto line = lines.begin() + 2;
    for (const auto& [layer, cells] : layers) {
      if (cells.contains(column)) put(*line, fmt::format("{:.2f}", 100 * cells.at(column)));
      ++line;
    }
  }
  std::string text = fmt::format("\nThe relative L2 error of each quantised tensor, in %{}:\n",
                                 is_shared ? "; of routed experts, the greatest" : "");
  for (const std::string& line : lines) text += line.empty() ? "" : one_line(line) + "\n";
  return text;
}

// What damage would have passed for the quantiser's loss.
std::vector<std::string> unseen_damage(const WeightsReport& report) {
  std::map<Rounding, int> tensors;
  int64_t too_small = 0;
  for (const QuantisedWeight& w : report.quantised) {
    if (w.gap.max_abs > 0) ++tensors[w.gap.rounding];
    too_small += w.gap.too_small;
  }
  std::vector<std::string> lines;
  const auto add = [&](Rounding rounding, const char* damage, const char* kind) {
    if (tensors[rounding] > 0)
      lines.push_back(fmt::format("{}, in {} with {}", damage, counted(tensors[rounding], "tensor"), kind));
  };
  constexpr const char* kSlight = "a few wrong weights, or a scale that is off by less than 1.65 times";
  add(Rounding::searched, "a few wrong weights, or a wrong scale in a block that has an important column",
      "fitted scales");
  add(Rounding::feedback, kSlight, "levels that are not all the nearest, as after GPTQ");
  add(Rounding::lattice, kSlight, "a lattice code");
  if (too_small > 0)
    lines.push_back(
        fmt::format("the loss of {} of the blocks, rows and columns, too small beside their neighbours for "
                    "the format to hold",
                    too_small));
  return lines;
}

// Empty unless the report is inconclusive.
std::string reason_of(const WeightsReport& report) {
  if (report.verdict() != Verdict::inconclusive) return "";
  int64_t parts = 0, tensors = 0;
  for (const QuantisedWeight& w : report.quantised) {
    parts += w.gap.doubtful;
    tensors += w.gap.doubtful > 0 ? 1 : 0;
  }
  return fmt::format(
      "nothing is beyond what a quantiser can do, but in {}, {} of the blocks, rows and columns "
      "cannot be told from ruined ones",
      counted(tensors, "tensor"), parts);
}

Conclusion agreement(const WeightsReport& report) {
  const bool is_lossy =
      std::ranges::any_of(report.quantised, [](const auto& w) { return w.gap.max_abs > 0; });
  Conclusion c{fmt::format("{} tensors and {} settings agree{}", report.tensors, report.settings,
                           is_lossy ? ", but for the loss of quantisation" : "")};
  if (report.verdict() == Verdict::inconclusive) {
    c.headline = reason_of(report);
    const auto most =
        std::ranges::max_element(report.quantised, {}, [](const auto& w) { return w.gap.doubtful; });
    c.facts.push_back({"most", fmt::format("{} in {}, such as {}", most->gap.doubtful, most->name,
                                           most->gap.most_doubtful)});
  }
  c.facts.push_back({"worst", report.worst_name.empty()
                                  ? "every value is equal"
                                  : fmt::format("{} × what rounding and quantisation allow, in {}",
                                                three_digits(report.worst_score), report.worst_name)});
  if (!report.folds.empty()) {
    c.facts.push_back(
        {"folded",
         fmt::format("{} and the matrices after {} have a scale for each channel, from {} to {}, as from "
                     "AWQ or SmoothQuant; the two sides cancel",
                     counted(std::ssize(report.folds), "tensor"), report.folds.size() == 1 ? "it" : "them",
                     three_digits(std::ranges::min(report.folds, {}, &Fold::least).least),
                     three_digits(std::ranges::max(report.folds, {}, &Fold::greatest).greatest))});
  }
  for (std::string& damage : unseen_damage(report)) c.facts.push_back({"unseen", std::move(damage)});
  return c;
}

Conclusion weights_conclusion(const WeightsReport& report) {
  if (report.wrong.empty()) return agreement(report);
  const WrongWeight& first = report.wrong[0];
  Conclusion c{first.name, {{"cause", first.cause + ": " + first.message}}};
  if (first.score && std::isfinite(*first.score))
    c.facts.push_back({"error", three_digits(*first.score) + " × what rounding and quantisation allow"});
  if (!first.in_a.empty() && first.in_a != first.name) c.facts.push_back({"in A", first.in_a});
  if (!first.in_b.empty() && first.in_b != first.name) c.facts.push_back({"in B", first.in_b});
  constexpr int kPrinted = 5;
  for (int i = 1; i < std::min(report.diverged, kPrinted); ++i)
    c.facts.push_back({"also", report.wrong[i].name + ": " + report.wrong[i].message});
  if (report.diverged > kPrinted)
    c.facts.push_back({"also", fmt::format("{} more", report.diverged - kPrinted)});
  return c;
}

}  // namespace

std::string to_terminal_text(const WeightsReport& report, Colour colour) {
  Facts facts = format_facts(report);
  facts.insert(facts.begin(), {{"A", report.a}, {"B", report.b}});
  if (!report.version.empty()) facts.push_back({"version", "firstdiff " + report.version});
  return setting_lines(facts) + loss_table(report) + "\n" +
         verdict_lines(report.verdict(), weights_conclusion(report), colour);
}

std::string to_json_text(const WeightsReport& report) {
  WeightsJson all = WeightsJson::array();
  for (const WrongWeight& wrong : report.wrong) all.push_back(wrong_json(wrong));
  WeightsJson quantised = WeightsJson::array(), folds = WeightsJson::array();
  for (const QuantisedWeight& each : report.quantised) quantised.push_back(quantised_json(each));
  for (const Fold& fold : report.folds) {
    folds.push_back({{"maker", fold.maker},
                     {"readers", fold.readers},
                     {"least", fold.least},
                     {"greatest", fold.greatest}});
  }
  const std::string reason = reason_of(report);
  const WeightsJson worst{{"tensor", report.worst_name}, {"score", report.worst_score}};
  return json_text({{"schema", "firstdiff-weights/1"},
                    {"versions", WeightsJson::object({{"firstdiff", report.version}})},
                    {"verdict", name_of(report.verdict())},
                    {"a", report.a},
                    {"b", report.b},
                    {"compared", report.tensors},
                    {"settings", report.settings},
                    {"diverged", report.diverged},
                    {"first", all.empty() ? WeightsJson() : all[0]},
                    {"worst_passing", only_if(!report.worst_name.empty(), worst)},
                    {"divergences", all},
                    {"reason", only_if(!reason.empty(), reason)},
                    {"unseen", unseen_damage(report)},
                    {"folds", folds},
                    {"quantised", quantised}});
}

}  // namespace firstdiff
