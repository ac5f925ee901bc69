// The folder that `--out` names. It shows the files of one result, beside whatever else the user keeps there.
#pragma once

#include "harness/report/files.h"
#include "harness/trace/staged_file.h"

namespace firstdiff {

constexpr const char *kCandidate = "candidate.h5", *kReference = "reference.h5";

// What a job's files must respect.
struct Keeping {
  PrivateTexts private_texts;
  std::vector<std::filesystem::path> inputs;  // traces that the job reads, which stay
  std::function<void()> confirm;              // is called last, and throws if the result is not to be kept
};

// Throws InputError if a result would replace something that firstdiff did not write. `parts` are the
// subfolders that get traces and reports, with an empty name for the folder itself.
void require_result_names(const std::filesystem::path& folder, const FileNames& parts);

// `fill` writes a result into the staging folder that it is given. Then the earlier result goes, its
// report.json first, and the new one comes, its report.json last. So whenever the process is killed, the
// folder shows files of one result only, and all of them if it shows a report.json.
void replace_result(const std::filesystem::path& folder, const Keeping& keeping,
                    const std::function<void(const std::filesystem::path&)>& fill);

// A result of reports alone. It notes the path of report.json in the report.
void save_report(Report& report, const std::filesystem::path& folder, const Keeping& keeping);

// For a job that ends with no verdict: an earlier one must not be taken for its own. The earlier traces stay,
// since they may be a baseline, and state no verdict.
void withdraw_reports(const std::filesystem::path& folder);

}  // namespace firstdiff
