#include "harness/report/files.h"

#include <algorithm>
#include <fstream>

#include "harness/report/html.h"
#include "harness/report/json.h"
#include "harness/report/markdown.h"
#include "harness/report/xml.h"
#include "harness/trace/staged_file.h"

namespace firstdiff {

void write_report_files(const Report& report, const PrivateTexts& texts,
                        const std::filesystem::path& folder) {
  const auto& [json, html, markdown, junit] = kReportFiles;
  const Report posted = postable(report, texts);
  write_whole_file(folder / html, to_html_text(posted));
  write_whole_file(folder / markdown, to_markdown_text(posted));
  write_whole_file(folder / junit, to_junit_text(posted));
  write_whole_file(folder / json, to_json_text(report));
}

bool is_report_file(const std::filesystem::path& file) {
  std::error_code ignored;
  if (!is_regular_file(symlink_status(file, ignored))) return false;
  std::string start(1024, '\0');
  std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  const auto has_either = [&](std::initializer_list<std::string_view> marks, size_t latest) {
    return std::ranges::any_of(marks, [&](std::string_view mark) { return start.find(mark) <= latest; });
  };
  const auto& [json, html, markdown, junit] = kReportFiles;
  const std::string name = file.filename();
  if (name == json) return start.starts_with("{\n  \"schema\": \"firstdiff-report/");
  if (name == html) {
    return has_either({"\n<title>firstdiff: pass</title>\n", "\n<title>firstdiff: diverged</title>\n",
                       "\n<title>firstdiff: inconclusive</title>\n"},
                      start.size());
  }
  if (name == markdown) {
    return has_either(
        {"## ✅ firstdiff: pass\n", "## ❌ firstdiff: diverged\n", "## ⚠️ firstdiff: inconclusive\n"}, 0);
  }
  return name == junit &&
         start.starts_with("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"firstdiff\" ");
}

}  // namespace firstdiff
