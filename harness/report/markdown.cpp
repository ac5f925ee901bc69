#include "harness/report/markdown.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"
#include "harness/report/layers.h"
#include "harness/report/terminal.h"

namespace firstdiff {
namespace {

constexpr size_t kListedDivergences = 20;  // GitHub cuts a comment at 65,536 characters

// Whether the text can be neither markup, nor a link, a mention or an emoji.
bool is_inert(std::string_view text) {
  const auto is_word = [&](size_t i) {
    return i < text.size() && std::isalnum(static_cast<unsigned char>(text[i])) != 0;
  };
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    const bool plain =
        is_word(i) || (c & 0x80) != 0 || std::string_view(" ,.;()%'=+-/").find(c) != std::string::npos;
    if (!plain && !(c == '_' && is_word(i - 1) && is_word(i + 1)) && text.substr(i, 2) != ": ") return false;
    if (i >= 3 && c == '.' &&
        std::ranges::all_of(text.substr(i - 3, 3), [](char w) { return (w | 32) == 'w'; }))
      return false;
  }
  return true;
}

std::string fence_for(std::string_view text, size_t least) {
  std::string fence(least, '`');
  while (text.find(fence) != std::string::npos) fence += '`';
  return fence;
}

// Backslashes would stop markup but not GitHub's links and mentions. A code span stops them all.
std::string inline_text(std::string_view raw) {
  const std::string text = one_line(raw);
  return is_inert(text) ? text : fmt::format("{0} {1} {0}", fence_for(text, 1), text);
}

std::string table_row(const std::vector<std::string>& cells) {
  std::string row = "|";
  for (const std::string& cell : cells) {
    row += ' ';
    for (const char c : inline_text(cell)) row += c == '|' ? "\\|" : std::string(1, c);
    row += " |";
  }
  return row + "\n";
}

std::string fact_list(const Facts& facts) {
  std::string text;
  for (const Fact& fact : facts) text += fmt::format("- **{}**: {}\n", fact.label, inline_text(fact.text));
  return text.empty() ? text : text + "\n";
}

std::string scenario_section(const Report& report) {
  if (report.scenarios.size() < 2) return {};
  std::string text = "| Scenario | Verdict | Result |\n|---|---|---|\n";
  for (const ScenarioResult& s : report.scenarios)
    text += table_row({s.name, std::string(name_of(s.verdict)), outline_of(report, s)});
  return text + "\n";
}

std::string divergence_section(const Report& report) {
  std::string rows;
  size_t count = 0;
  for (const ScenarioResult& s : report.scenarios) {
    for (const Finding* f : divergences_of(s)) {
      if (++count > kListedDivergences) continue;
      const std::string layers = f->layers.size() > 1 ? "; the same in " + numbered("layer", f->layers) : "";
      rows +=
          table_row({conclusion_of(report, s, *f).headline + layers, f->score ? three_digits(*f->score) : "",
                     std::string(name_of(f->cause)), printable(f->message)});
    }
  }
  if (count < 2) return {};
  return fmt::format("| Divergence | Score | Cause | Evidence |\n|---|--:|---|---|\n{}\n{}", rows,
                     count > kListedDivergences
                         ? fmt::format("report.html has {} more.\n\n", count - kListedDivergences)
                         : "");
}

std::string layer_section(const Report& report) {
  LayerTable table = layer_table(report);
  if (table.rows.empty()) return {};
  // The strip of steps needs a font of fixed width.
  const size_t columns = table.columns.size() - (table.columns.back().title == "steps" ? 1 : 0);
  std::string titles = "|", rule = "|", rows;
  for (const LayerTable::Column& column : std::span(table.columns).first(columns)) {
    titles += " " + column.title + " |";
    rule += column.numeric ? "--:|" : "---|";
  }
  for (LayerTable::Row& row : table.rows) {
    row.cells.resize(columns);
    rows += table_row(row.cells);
  }
  return fmt::format("<details><summary>Layers</summary>\n\n{}\n{}\n{}\n</details>\n\n", titles, rule, rows);
}

}  // namespace

std::string to_markdown_text(const Report& report) {
  const Verdict verdict = report.verdict();
  const Conclusion conclusion = conclusion_of(report);
  std::string text = fmt::format("## {} firstdiff: {}\n\n",
                                 verdict == Verdict::pass       ? "✅"
                                 : verdict == Verdict::diverged ? "❌"
                                                                : "⚠️",
                                 name_of(verdict));
  Facts facts = conclusion.facts;
  facts.insert(facts.begin(), {verdict == Verdict::diverged ? "first" : "result", conclusion.headline});
  for (Fact& fact : setting_of(report)) facts.push_back(std::move(fact));
  text += fact_list(facts);
  if (!report.command.empty()) {
    const std::string command = printable(report.command, report.command.size());
    text += fmt::format("{0}\n{1}\n{0}\n\n", fence_for(command, 3), command);
  }
  return text + scenario_section(report) + divergence_section(report) + layer_section(report);
}

}  // namespace firstdiff
