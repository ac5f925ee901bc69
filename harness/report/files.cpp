#include "harness/report/files.h"

#include "harness/report/json.h"
#include "harness/trace/staged_file.h"

namespace firstdiff {

void write_report_files(const Report& report, const std::filesystem::path& folder) {
  write_whole_file(folder / kReportFiles[0], to_json_text(report));
}

}  // namespace firstdiff
