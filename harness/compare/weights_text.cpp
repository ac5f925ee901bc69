#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "harness/compare/weights.h"
#include "harness/report/json.h"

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

Conclusion weights_conclusion(const WeightsReport& report) {
  if (report.wrong.empty()) {
    Conclusion c{fmt::format("{} tensors and {} settings agree", report.tensors, report.settings)};
    c.facts.push_back({"worst", report.worst_name.empty()
                                    ? "every value is equal"
                                    : fmt::format("{} × what rounding and quantisation allow, in {}",
                                                  three_digits(report.worst_score), report.worst_name)});
    return c;
  }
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
  return setting_lines({{"A", report.a}, {"B", report.b}}) + "\n" +
         verdict_lines(report.verdict(), weights_conclusion(report), colour);
}

std::string to_json_text(const WeightsReport& report) {
  WeightsJson all = WeightsJson::array();
  for (const WrongWeight& wrong : report.wrong) all.push_back(wrong_json(wrong));
  const WeightsJson worst{{"tensor", report.worst_name}, {"score", report.worst_score}};
  return json_text({{"schema", "firstdiff-weights/1"},
                    {"verdict", name_of(report.verdict())},
                    {"a", report.a},
                    {"b", report.b},
                    {"compared", report.tensors},
                    {"settings", report.settings},
                    {"diverged", report.diverged},
                    {"first", all.empty() ? WeightsJson() : all[0]},
                    {"worst_passing", only_if(!report.worst_name.empty(), worst)},
                    {"divergences", all}});
}

}  // namespace firstdiff
