// A file belongs to the earlier result only if its content says so. A report is known by its first lines. A
// trace may be a baseline that the user recorded or copied there, so a report of `run` must vouch for it.
#include "harness/jobs/result_folder.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "harness/trace/hdf5_trace.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

// Names a run's traces, one a line, for as long as they outlive the reports that vouched for them.
constexpr const char* kTraceList = ".firstdiff-traces";

bool is_plain_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(fs::symlink_status(path, ignored));
}

bool is_result_file(const fs::path& file) {
  const fs::path name = file.filename();
  if (name == kCandidate || name == kReference) return is_own_trace(file);
  return name == kTraceList || is_report_file(file);
}

// What the report.json of a run of one scenario says of that run.
struct ReportedRun {
  std::string scenario, fingerprint, engine;
  int steps = 0;
  bool among_all = false;  // it was one of --scenario all

  bool wrote(const fs::path& name, const TraceHeader& header) const {
    return header.scenario == scenario && header.fingerprint == fingerprint && header.steps == steps &&
           (name.filename() == kCandidate ? header.engine == engine : header.engine == "reference");
  }
};

std::optional<ReportedRun> reported_run(const fs::path& folder) {
  if (!is_report_file(folder / kReportFiles[0])) return std::nullopt;
  std::ifstream in(folder / kReportFiles[0]);
  std::string head;  // all but the two long lists
  for (std::string line; std::getline(in, line) && !line.starts_with("  \"timeline\"");) head += line;
  try {
    const auto report = nlohmann::json::parse(head + "\"timeline\": null}");
    const auto says = [command = report.at("command").get<std::string>()](const char* words) {
      return command.find(words) != std::string::npos;
    };
    if (report.at("scenarios").size() != 1 || !(says(" run --model") || says("firstdiff.run(")))
      return std::nullopt;
    return ReportedRun{report["scenarios"].at(0).at("name"), report.at("model").at("fingerprint"),
                       report.at("engine").at("name"), report["scenarios"].at(0).at("steps"),
                       says(" --scenario all") || says("scenario='all'")};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

class EarlierResult {
 public:
  explicit EarlierResult(fs::path folder) : folder_(std::move(folder)) {
    std::ifstream list(folder_ / kTraceList);
    for (std::string line; std::getline(list, line);) listed_.insert(line);
    add({}, reported_run(folder_));
    std::error_code error;
    for (fs::directory_iterator at(folder_, error), end; !error && at != end; at.increment(error)) {
      std::error_code ignored;
      if (!fs::is_directory(at->symlink_status(ignored))) continue;
      // Any other subfolder is the user's, even if it was the --out of another job.
      const fs::path part = at->path().filename();
      const auto run = reported_run(at->path());
      if (run && run->among_all && run->scenario == part) {
        add(part, run);
      } else {
        add_traces(part, std::nullopt);
      }
    }
  }

  std::string trace_list() const {
    std::string text;
    for (const fs::path& name : traces) text += name.string() + "\n";
    return text;
  }

  bool has_one_of(const std::vector<fs::path>& files) const {
    return std::ranges::any_of(files, [&](const fs::path& file) {
      std::error_code ignored;
      return std::ranges::any_of(
          traces, [&](const fs::path& name) { return fs::equivalent(file, folder_ / name, ignored); });
    });
  }

  FileNames reports, traces;

 private:
  void add(const fs::path& part, const std::optional<ReportedRun>& run) {
    for (const char* name : kReportFiles) {
      if (is_report_file(folder_ / part / name)) reports.insert(part / name);
    }
    add_traces(part, run);
  }

  void add_traces(const fs::path& part, const std::optional<ReportedRun>& run) {
    for (const fs::path& name : {part / kCandidate, part / kReference}) {
      if (!(run || listed_.contains(name)) || !is_plain_file(folder_ / name)) continue;
      const auto header = own_trace_header(folder_ / name);
      if (header && (!run || run->wrote(name, *header))) traces.insert(name);
    }
  }

  fs::path folder_;
  FileNames listed_;
};

}  // namespace

void require_result_names(const fs::path& folder, const FileNames& parts) {
  FileNames names(kReportFiles.begin(), kReportFiles.end());
  for (const fs::path& part : parts) {
    for (const char* name : kReportFiles) names.insert(part / name);
    names.insert({part / kCandidate, part / kReference});
  }
  require_replaceable(folder, names, is_result_file);
}

void replace_result(const fs::path& folder, const Keeping& keeping,
                    const std::function<void(const fs::path&)>& fill) {
  replace_files(folder, is_result_file, [&](StagedFolder& staged) {
    fill(staged.path());
    if (keeping.confirm) keeping.confirm();
    staged.commit([&] {
      EarlierResult earlier(folder);
      FileNames stale = earlier.reports;
      if (earlier.has_one_of(keeping.inputs)) {
        write_whole_file(staged.path() / kTraceList, earlier.trace_list());
      } else {
        stale.merge(earlier.traces);
        if (is_plain_file(folder / kTraceList)) stale.insert(kTraceList);
      }
      return stale;
    });
  });
}

void save_report(Report& report, const fs::path& folder, const Keeping& keeping) {
  report.file = folder / kReportFiles[0];
  replace_result(folder, keeping,
                 [&](const fs::path& staged) { write_report_files(report, keeping.private_texts, staged); });
}

// It stages nothing, since a full disk may be why the job failed.
void withdraw_reports(const fs::path& folder) {
  with_folder_locked(folder, [&] {
    const EarlierResult earlier(folder);
    if (earlier.reports.empty()) return;
    std::error_code ignored;
    for (const fs::path& name : earlier.reports) fs::remove(folder / name, ignored);
    fs::remove(folder / kTraceList, ignored);
    if (!earlier.traces.empty()) std::ofstream(folder / kTraceList) << earlier.trace_list();
  });
}

}  // namespace firstdiff
