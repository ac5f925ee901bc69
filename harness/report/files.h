// The reports that `--out` receives.
#pragma once

#include <array>
#include <filesystem>

#include "harness/report/postable.h"

namespace firstdiff {

inline constexpr std::array kReportFiles{"report.json", "report.html", "report.md", "junit.xml"};

// Writes kReportFiles into a folder that has none.
void write_report_files(const Report& report, const PrivateTexts& texts, const std::filesystem::path& folder);

// Whether the file has one of those names, and starts as every release of firstdiff starts it.
bool is_report_file(const std::filesystem::path& file);

}  // namespace firstdiff
