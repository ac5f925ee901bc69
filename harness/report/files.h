// The files that `--out` receives.
#pragma once

#include <array>
#include <filesystem>

#include "harness/report/report.h"

namespace firstdiff {

constexpr std::array kReportFiles{"report.json"};

// Writes kReportFiles into a folder that exists, each under a temporary name until it is whole. The page of a
// report with several scenarios is an index, which links to <scenario name>/report.html.
void write_report_files(const Report& report, const std::filesystem::path& folder);

}  // namespace firstdiff
