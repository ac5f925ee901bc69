// The files that `--out` receives.
#pragma once

#include <array>
#include <filesystem>

#include "harness/report/report.h"

namespace firstdiff {

constexpr std::array kReportFiles{"report.json", "report.html", "report.md", "junit.xml"};

// Writes kReportFiles into a folder, each under a temporary name until it is whole.
void write_report_files(const Report& report, const std::filesystem::path& folder);

}  // namespace firstdiff
