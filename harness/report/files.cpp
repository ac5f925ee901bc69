#include "harness/report/files.h"

#include "harness/report/html.h"
#include "harness/report/json.h"
#include "harness/report/markdown.h"
#include "harness/report/xml.h"
#include "harness/trace/staged_file.h"

namespace firstdiff {

void write_report_files(const Report& report, const std::filesystem::path& folder) {
  const auto& [json, html, markdown, junit] = kReportFiles;
  write_whole_file(folder / html, to_html_text(report));
  write_whole_file(folder / markdown, to_markdown_text(report));
  write_whole_file(folder / junit, to_junit_text(report));
  write_whole_file(folder / json, to_json_text(report));
}

}  // namespace firstdiff
