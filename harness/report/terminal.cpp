#include "harness/report/terminal.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"
#include "harness/report/layers.h"

namespace firstdiff {
namespace {

constexpr std::string_view kBold = "1", kFaint = "2", kRed = "1;31", kGreen = "1;32", kYellow = "1;33";

// `text` must be safe already.
std::string painted(const std::string& text, std::string_view code, Colour colour) {
  return colour == Colour::on ? fmt::format("\033[{}m{}\033[0m", code, text) : text;
}

std::string_view paint_of(Verdict verdict) {
  return verdict == Verdict::pass ? kGreen : verdict == Verdict::diverged ? kRed : kYellow;
}

std::string scenario_lines(const Report& report, Colour colour) {
  size_t width = 0;
  for (const ScenarioResult& s : report.scenarios) width = std::max(width, one_line(s.name).size());
  std::string text;
  for (const ScenarioResult& s : report.scenarios) {
    text += fmt::format("  {:<{}}  {}  {}\n", one_line(s.name), width,
                        painted(fmt::format("{:<12}", name_of(s.verdict)), paint_of(s.verdict), colour),
                        one_line(outline_of(report, s)));
  }
  return text;
}

std::string table_lines(const LayerTable& table, Colour colour) {
  std::vector<std::string> titles;
  std::vector<size_t> widths;
  for (const LayerTable::Column& column : table.columns) {
    size_t width = column.title.size();
    for (const LayerTable::Row& row : table.rows) width = std::max(width, row.cells[titles.size()].size());
    titles.push_back(column.title);
    widths.push_back(width);
  }
  const auto line = [&](const std::vector<std::string>& cells) {
    std::string text;
    for (size_t i = 0; i < cells.size(); ++i) {
      text += table.columns[i].numeric ? fmt::format("{:>{}}  ", cells[i], widths[i])
                                       : fmt::format("{:<{}}  ", cells[i], widths[i]);
    }
    return one_line(text.substr(0, text.find_last_not_of(' ') + 1));
  };
  std::string text = painted(line(titles), kFaint, colour) + "\n";
  for (const LayerTable::Row& row : table.rows)
    text += painted(line(row.cells), kRed, row.diverged ? colour : Colour::off) + "\n";
  return text;
}

}  // namespace

std::string one_line(std::string_view text) { return printable(text, 2000); }

std::string setting_lines(const Facts& facts) {
  std::string text;
  for (const Fact& fact : facts) text += fmt::format("{:<8}  {}\n", fact.label, one_line(fact.text));
  return text;
}

std::string verdict_lines(Verdict verdict, const Conclusion& conclusion, Colour colour) {
  std::string name(name_of(verdict));
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  std::string text = fmt::format("{}  {}\n", painted(name, paint_of(verdict), colour),
                                 painted(one_line(conclusion.headline), kBold, colour));
  for (const Fact& fact : conclusion.facts)
    text += fmt::format("  {:<7} {}\n", fact.label, one_line(fact.text));
  return text;
}

std::string to_terminal_text(const Report& report, Colour colour) {
  std::string text = setting_lines(setting_of(report));
  if (report.scenarios.size() != 1) text += scenario_lines(report, colour);
  if (const LayerTable table = layer_table(report); !table.rows.empty())
    text += "\n" + table_lines(table, colour);
  Conclusion conclusion = conclusion_of(report);
  if (!report.file.empty())
    conclusion.facts.push_back({"report", std::filesystem::path(report.file).replace_extension(".html")});
  return text + "\n" + verdict_lines(report.verdict(), conclusion, colour);
}

}  // namespace firstdiff
