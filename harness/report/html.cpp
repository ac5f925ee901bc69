// The data that page/data.js reads.
#include "harness/report/html.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/interrupt.h"
#include "core/text.h"
#include "harness/report/layers.h"
#include "harness/report/terminal.h"
#include "harness/report/xml.h"

namespace firstdiff {

extern const std::string_view kPageTemplate;  // page/embed.cmake makes it

namespace {

using PageJson = nlohmann::json;

// With 19 bytes for each of 300,000 tensors, this keeps the page under 10 MB.
constexpr size_t kDetailBytes = 3'000'000;

// Sixteen bits for each figure: its three significant digits, from 1e-33 to 9.99e38.
class Figures {
 public:
  void add_integer(int value) { bytes_.append({static_cast<char>(value), static_cast<char>(value >> 8)}); }

  void add(std::optional<double> value) {
    constexpr int kAbsent = 65535, kNan = 65534, kInfinite = 65533, kDecades = 33, kPerDecade = 900;
    if (!value) return add_integer(kAbsent);
    if (std::isnan(*value)) return add_integer(kNan);
    if (*value <= 0) return add_integer(0);
    if (*value >= 9.995e38) return add_integer(kInfinite);
    const double size = std::max(*value, 1e-33), decade = std::floor(std::log10(size));
    const double digits = std::round(size / std::pow(10, decade - 2));  // 1000 is 100 of the next decade
    add_integer(std::max(1, static_cast<int>((decade + kDecades) * kPerDecade + digits - 99)));
  }

  std::string base64() const {
    constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    std::string text;
    uint32_t bits = 0;
    int count = 0;
    for (const unsigned char byte : bytes_) {
      bits = bits << 8 | byte;
      for (count += 8; count >= 6; count -= 6) text += kDigits[bits >> (count - 6) & 63];
    }
    if (count > 0) text += kDigits[bits << (6 - count) & 63];
    return text;
  }

 private:
  std::string bytes_;
};

std::string packed(const std::vector<float>& values) {
  Figures figures;
  for (const float value : values) figures.add(value);
  return figures.base64();
}

PageJson conclusion_data(const Conclusion& conclusion) {
  PageJson facts = PageJson::array();
  for (const Fact& fact : conclusion.facts)
    facts.push_back(PageJson::array({fact.label, one_line(fact.text)}));
  return {{"headline", one_line(conclusion.headline)}, {"facts", facts}};
}

class PageData {
 public:
  explicit PageData(const Report& report) : report_(report) {
    for (const TensorId id : report.tensors) indices_.emplace(id, indices_.size());
  }

  std::string text() const {
    constexpr std::array kRowAxes{"token", "position", "tap", "head", "row"};  // by StageKind
    const int layers = layer_count(report_);
    PageJson names = PageJson::array(), scenarios = PageJson::array();
    for (const TensorId id : report_.tensors) {
      names.push_back(
          {name_of(id), name_of(id.stage), block_of(id, layers),
           kRowAxes.at(static_cast<size_t>(report_.states.contains(id.stage) ? report_.states.at(id.stage)
                                                                             : StageKind::activation)),
           formula_of(report_, id), static_cast<int>(std::ranges::binary_search(report_.aliases, id))});
    }
    for (const ScenarioResult& result : report_.scenarios) scenarios.push_back(scenario(result));
    add_details(scenarios);
    const PageJson data{{"verdict", name_of(report_.verdict())},
                        {"conclusion", conclusion_data(conclusion_of(report_))},
                        {"setting", conclusion_data({"", setting_of(report_)})["facts"]},
                        {"command", printable(report_.command, report_.command.size())},
                        {"diff", report_.baseline.has_value()},
                        {"alarm", report_.baseline ? 1 : kAlarm},
                        {"layers", layers},
                        {"mixers", report_.mixers},
                        {"names", std::move(names)},
                        {"scenarios", std::move(scenarios)}};
    // Nothing in a script element may look like a tag.
    std::string escaped;
    for (const char c : data.dump()) c == '<' ? escaped += "\\u003c" : escaped += c;
    return escaped;
  }

 private:
  PageJson scenario(const ScenarioResult& result) const {
    Figures tensors, by_moment;
    std::vector<int> counts(result.moments.size());
    // The page takes each moment's tensors as one run, and those of a batch come by dataflow first.
    std::vector<Measured> in_order = result.tensors;
    std::ranges::stable_sort(in_order, {}, &Measured::moment);
    for (const Measured& t : in_order) {
      poll_interrupt();
      ++counts.at(t.moment);
      tensors.add_integer(indices_.at(t.id));
      tensors.add_integer(t.status);
      for (const float figure : {t.score, t.max_abs, t.relative_l2, t.cosine_gap}) tensors.add(figure);
      tensors.add(t.accumulated);
    }
    PageJson moments = PageJson::array(), findings = PageJson::array();
    for (const Moment& m : result.moments) {
      // The tokens themselves would spell out the prompt.
      moments.push_back({m.step, m.seq, one_line(m.during), counts[moments.size()], m.tokens.size()});
      by_moment.add(m.kl);
      by_moment.add(m.top1 ? std::optional(1 - *m.top1) : std::nullopt);
    }
    for (const Finding* finding : divergences_of(result)) findings.push_back(finding_data(result, *finding));
    return {{"name", one_line(result.name)},
            {"verdict", name_of(result.verdict)},
            {"outline", one_line(outline_of(report_, result))},
            {"steps", result.steps},
            {"absent", result.is_of_a_part() ? "not judged" : "not tapped"},
            {"moments", std::move(moments)},
            {"impact", by_moment.base64()},
            {"tensors", tensors.base64()},
            {"findings", std::move(findings)},
            {"details", PageJson::array()}};
  }

  PageJson finding_data(const ScenarioResult& result, const Finding& finding) const {
    PageJson data = conclusion_data(conclusion_of(report_, result, finding));
    const auto alike = std::ranges::find_if(
        result.moments, [&](const Moment& m) { return m.step == finding.step && m.seq == finding.seq; });
    if (finding.moment || alike != result.moments.end())
      data["moment"] = finding.moment.value_or(alike - result.moments.begin());
    if (finding.tensor) data["name"] = indices_.at(*finding.tensor);
    data["step"] = finding.step;
    data["during"] =
        one_line(finding.during) + (finding.ranks.empty() ? "" : ", on " + numbered("rank", finding.ranks));
    data["cause"] = name_of(finding.cause);
    data["message"] = one_line(finding.message) +
                      (finding.layers.size() > 1 ? "; the same in " + numbered("layer", finding.layers) : "");
    data["score"] = finding.score ? three_digits(*finding.score) : "";
    return data;
  }

  PageJson detail_data(const Detail& d) const {
    PageJson data{{"moment", d.moment},
                  {"name", indices_.at(d.id)},
                  {"inNoise", d.in_noise},
                  {"sizes", {d.first_row, d.rows, d.width, d.head_width}},
                  {"bins", {d.rows_per_bin, d.columns_per_bin, d.heads_per_bin}},
                  {"grid", packed(d.grid)},
                  {"heads", packed(d.heads)},
                  {"worst", PageJson::array()}};
    for (const Detail::Element& e : d.worst) {
      // Enough digits to show where the two part.
      const double apart = std::log10(std::abs(e.expected / (e.actual - e.expected)));
      const int digits = std::isfinite(apart) ? std::clamp(static_cast<int>(apart) + 3, 5, 17) : 5;
      data["worst"].push_back({e.row, e.column, fmt::format("{:.{}g}", e.actual, digits),
                               fmt::format("{:.{}g}", e.expected, digits),
                               three_digits(std::abs(e.actual - e.expected)), three_digits(e.error)});
    }
    if (d.cache) {
      PageJson written = PageJson::array();
      for (const RowRun& run : d.cache->written) written.push_back({run.first, run.end});
      data["cache"] = {
          {"rows", d.cache->rows}, {"due", {d.cache->due.first, d.cache->due.end}}, {"written", written}};
    }
    return data;
  }

  // Each scenario lists its most telling details first, so they take turns until the space is used.
  void add_details(PageJson& scenarios) const {
    size_t bytes = 0, longest = 0;
    for (const ScenarioResult& s : report_.scenarios) longest = std::max(longest, s.details.size());
    for (size_t turn = 0; turn < longest && bytes < kDetailBytes; ++turn) {
      for (size_t s = 0; s < scenarios.size(); ++s) {
        if (turn >= report_.scenarios[s].details.size()) continue;
        PageJson detail = detail_data(report_.scenarios[s].details[turn]);
        bytes += detail.dump().size();
        scenarios[s]["details"].push_back(std::move(detail));
      }
    }
  }

  const Report& report_;
  std::map<TensorId, int> indices_;
};

}  // namespace

std::string to_html_text(const Report& report) {
  // In the order of the template, so that no marker is looked for in text that has been filled in.
  const std::array<std::pair<std::string_view, std::string>, 3> fills{
      {{"{{title}}", fmt::format("firstdiff: {}", name_of(report.verdict()))},
       {"{{plain}}", xml_escaped(to_terminal_text(report))},
       {"{{data}}", PageData(report).text()}}};
  std::string page;
  std::string_view rest = kPageTemplate;
  for (const auto& [marker, text] : fills) {
    const size_t at = rest.find(marker);
    page.append(rest.substr(0, at)).append(text);
    rest.remove_prefix(at + marker.size());
  }
  return page.append(rest);
}

}  // namespace firstdiff
