// The page, the Markdown and the JUnit XML get attached and posted, so they say nothing of the user's machine
// or data. The terminal and report.json say everything.
#pragma once

#include "harness/result/report.h"

namespace firstdiff {

struct PrivateTexts {
  std::string command;              // to show in place of the report's own
  std::vector<std::string> paths;   // that the user gave, and which may have spaces
  std::vector<std::string> values;  // of engine options, which an engine may repeat in its messages
};

// ".../name" for an absolute path; any other as it is.
std::string without_folders(const std::string& path);

// The report without its prompt, the folders of absolute paths and the values of engine options.
Report postable(Report report, const PrivateTexts& texts);

}  // namespace firstdiff
