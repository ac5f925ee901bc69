#include "harness/report/xml.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"
#include "harness/report/layers.h"
#include "harness/report/part_text.h"
#include "harness/report/terminal.h"

namespace firstdiff {
namespace {

std::string attribute(std::string_view text) { return xml_escaped(one_line(text)); }

struct Counts {
  int tests = 0, failures = 0, errors = 0, skipped = 0;

  // The xUnit schema allows `skipped` on a suite, but not on the list of suites.
  std::string attributes() const {
    return fmt::format(R"(tests="{}" failures="{}" errors="{}")", tests, failures, errors);
  }
};

struct TestCase {
  std::string name;
  Verdict verdict = Verdict::pass;
  std::string type, message;
  std::string body;  // safe lines
};

std::string finding_lines(const Report& report, const ScenarioResult& result, const Finding& finding) {
  return verdict_lines(Verdict::diverged, conclusion_of(report, result, finding), Colour::off);
}

TestCase verdict_case(const Report& report, const ScenarioResult& result) {
  TestCase test{"verdict", result.verdict, std::string(name_of(result.verdict)), outline_of(report, result)};
  // A skip that makes the whole run inconclusive must not look like success.
  const auto is_skipped = [](const ScenarioResult& s) { return s.verdict == Verdict::skipped; };
  if (is_skipped(result) &&
      ((report.require_all && result.required) || std::ranges::all_of(report.scenarios, is_skipped)))
    test.verdict = Verdict::inconclusive;
  if (result.first) {
    test.type = name_of(result.first->cause);
    test.body = finding_lines(report, result, *result.first);
  }
  if (!report.command.empty()) test.body += "  replay  " + printable(report.command, report.command.size());
  return test;
}

std::vector<TestCase> cases_of(const Report& report, const ScenarioResult& result) {
  std::vector<TestCase> cases{verdict_case(report, result)};
  const auto with_the_rest = [&] {
    if (result.is_of_a_part()) {
      cases.push_back({"the rest", Verdict::skipped, "",
                       "not judged: " + describe(*result.part, result.part->omitted())});
    }
    return std::move(cases);
  };
  if (result.tensors.empty()) return with_the_rest();
  const int layers = layer_count(report);
  for (const LayerSummary& layer : summarise_layers(report, std::span(&result, 1))) {
    const int row = static_cast<int>(cases.size()) - 1;
    TestCase& test =
        cases.emplace_back(TestCase{row == 0 || row > layers ? layer.name : "layer " + layer.name});
    if (!layer.shown) test = {test.name, Verdict::skipped, "", layer.absence};
    if (layer.diverged == 0) continue;
    test = {
        test.name, Verdict::diverged, "diverged",
        fmt::format("{} at step {}, with score {}; {} of {} diverged", name_of(layer.shown->id), layer.step,
                    three_digits(layer.shown->score), layer.diverged, counted(layer.compared, "tensor"))};
    for (const Finding* finding : divergences_of(result)) {
      if ((finding->tensor && block_of(*finding->tensor, layers) == row) ||
          std::ranges::count(finding->layers, row - 1) > 0)
        test.body += finding_lines(report, result, *finding);
    }
  }
  return with_the_rest();
}

std::string properties_of(const Facts& facts) {
  std::string lines;
  for (const Fact& fact : facts)
    lines += fmt::format("      <property name=\"{}\" value=\"{}\"/>\n", fact.label, attribute(fact.text));
  return lines;
}

std::string case_xml(const std::string& suite, const TestCase& test) {
  const std::string open =
      fmt::format(R"(    <testcase classname="firstdiff.{}" name="{}")", suite, test.name);
  if (test.verdict == Verdict::pass) return open + "/>\n";
  if (test.verdict == Verdict::skipped)
    return fmt::format("{}><skipped message=\"{}\"/></testcase>\n", open, attribute(test.message));
  return fmt::format("{0}><{1} type=\"{2}\" message=\"{3}\">{4}</{1}></testcase>\n", open,
                     test.verdict == Verdict::diverged ? "failure" : "error", test.type,
                     attribute(test.message), xml_escaped(test.body));
}

}  // namespace

std::string xml_escaped(std::string_view text) {
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view next = text.substr(i, 3);
    if (next == "\xef\xbf\xbe" || next == "\xef\xbf\xbf") {  // valid UTF-8, but XML forbids them
      out += "\uFFFD";
      i += 2;
    } else if (std::string_view("&<>\"'").find(text[i]) != std::string::npos) {
      out += fmt::format("&#{};", static_cast<int>(text[i]));
    } else {
      out += text[i];
    }
  }
  return out;
}

std::string to_junit_text(const Report& report) {
  const std::string setting = properties_of(setting_of(report));
  std::string suites;
  Counts all;
  for (const ScenarioResult& result : report.scenarios) {
    const std::string name = attribute(result.name);
    Counts own;
    std::string cases;
    for (const TestCase& test : cases_of(report, result)) {
      cases += case_xml(name, test);
      for (Counts* counts : {&own, &all}) {
        ++counts->tests;
        counts->failures += test.verdict == Verdict::diverged ? 1 : 0;
        counts->errors += test.verdict == Verdict::inconclusive ? 1 : 0;
        counts->skipped += test.verdict == Verdict::skipped ? 1 : 0;
      }
    }
    suites += fmt::format(
        "  <testsuite name=\"{}\" {} skipped=\"{}\">\n    <properties>\n{}    </properties>\n{}  "
        "</testsuite>\n",
        name, own.attributes(), own.skipped, setting + properties_of(part_facts(result)), cases);
  }
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"firstdiff\" {}>\n{}</testsuites>\n",
      all.attributes(), suites);
}

}  // namespace firstdiff
