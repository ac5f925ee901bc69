// A file belongs to the earlier result only if its content says so. A report is known by its first lines. A
// trace may be a baseline that the user recorded or copied there, so a report of `run` must vouch for it.
#include "harness/jobs/result_folder.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "core/platform/files.h"
#include "harness/trace/hdf5_trace.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

// A hidden list vouches for a result's files, one a line, while no report.json does: for traces that outlive
// their reports, and for whatever a kill leaves of a result that is coming or going.
constexpr const char* kFileList = ".firstdiff-traces";

using Entries = std::set<std::string>;

// The time of a file's last change, then its name. So a file that is written there later is not listed.
std::string entry_for(const fs::path& folder, const fs::path& name) {
  std::error_code ignored;
  return std::to_string(
             static_cast<int64_t>(fs::last_write_time(folder / name, ignored).time_since_epoch().count())) +
         ' ' + name.string();
}

Entries entries_for(const fs::path& folder, const FileNames& names, Entries entries = {}) {
  for (const fs::path& name : names) entries.insert(entry_for(folder, name));
  return entries;
}

void put_file_list(const fs::path& folder, const Entries& entries) {
  const fs::path list = folder / kFileList, fresh = list.string() + ".new";
  fs::remove(fresh);
  if (entries.empty()) {
    fs::remove(list);
    return;
  }
  std::ofstream out(fresh);
  for (const std::string& entry : entries) out << entry << '\n';
  out.close();
  if (!out) {
    const std::error_code error(errno, std::generic_category());
    fs::remove(fresh);
    throw fs::filesystem_error("cannot write", list, error);
  }
  fs::rename(fresh, list);
}

FileNames united(FileNames names, const FileNames& more) {
  names.insert(more.begin(), more.end());
  return names;
}

// A report.json says that all around and below it is there, so it comes after those files. Traces come before
// any report.
std::vector<fs::path> in_order_of_arrival(const FileNames& names) {
  std::vector<fs::path> ordered(names.begin(), names.end());
  std::ranges::stable_sort(ordered, {}, [](const fs::path& name) {
    if (name.filename() == kReportFiles[0]) return name.has_parent_path() ? 2 : 3;
    return name.extension() == ".h5" ? 0 : 1;
  });
  return ordered;
}

std::vector<fs::path> in_order_of_removal(const FileNames& names) {
  std::vector<fs::path> ordered = in_order_of_arrival(names);
  std::ranges::reverse(ordered);
  return ordered;
}

bool is_plain_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(fs::symlink_status(path, ignored));
}

bool is_result_file(const fs::path& file) {
  const fs::path name = file.filename();
  if (name == kCandidate || name == kReference) return is_own_trace(file);
  return is_report_file(file);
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
    const auto says = [command = report.at("command").get<std::string>() + " "](const std::string& words) {
      return command.find(words) != std::string::npos;
    };
    const auto runs = [&](const std::string& set) {
      return says(" --scenario " + set + " ") || says("scenario='" + set + "'");
    };
    if (report.at("scenarios").size() != 1 || !(says(" run --model") || says("firstdiff.run(")))
      return std::nullopt;
    return ReportedRun{report["scenarios"].at(0).at("name"), report.at("model").at("fingerprint"),
                       report.at("engine").at("name"), report["scenarios"].at(0).at("steps"),
                       runs("all") || runs("long") || runs("longest")};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

class EarlierResult {
 public:
  explicit EarlierResult(fs::path folder) : folder_(std::move(folder)) {
    std::ifstream list(folder_ / kFileList);
    for (std::string line; std::getline(list, line);) listed_.insert(line);
    parts_[{}] = reported_run(folder_);
    std::error_code error;
    for (fs::directory_iterator at(folder_, error), end; !error && at != end; at.increment(error)) {
      std::error_code ignored;
      if (!fs::is_directory(at->symlink_status(ignored))) continue;
      // Any other subfolder with a report.json is the user's, even if it was the --out of another job.
      const fs::path part = at->path().filename();
      const auto run = reported_run(at->path());
      if ((run && run->among_all && run->scenario == part) || !is_report_file(at->path() / kReportFiles[0]))
        parts_[part] = run;
    }
  }

  FileNames reports() const {
    FileNames names;
    for (const auto& [part, run] : parts_) {
      for (const char* name : kReportFiles) {
        if ((part.empty() || run || is_listed(part / name)) && is_report_file(folder_ / part / name))
          names.insert(part / name);
      }
    }
    return names;
  }

  FileNames traces() const {
    FileNames names;
    for (const auto& [part, run] : parts_) {
      for (const fs::path& name : {part / kCandidate, part / kReference}) {
        if (!(run || is_listed(name)) || !is_plain_file(folder_ / name)) continue;
        const auto header = own_trace_header(folder_ / name);
        if (header && (!run || run->wrote(name, *header))) names.insert(name);
      }
    }
    return names;
  }

  void remove_empty_parts() const {
    FileNames listed_parts;
    for (const std::string& entry : listed_)
      listed_parts.insert(fs::path(entry.substr(entry.find(' ') + 1)).parent_path());
    for (const auto& [part, run] : parts_) {
      if (!part.empty() && (run || listed_parts.contains(part)))
        platform::remove_empty_folder(folder_ / part);
    }
  }

 private:
  bool is_listed(const fs::path& name) const { return listed_.contains(entry_for(folder_, name)); }

  fs::path folder_;
  Entries listed_;
  std::map<fs::path, std::optional<ReportedRun>> parts_;  // The folder itself has the empty name.
};

bool holds_one_of(const fs::path& folder, const FileNames& names, const std::vector<fs::path>& files) {
  return std::ranges::any_of(files, [&](const fs::path& file) {
    std::error_code ignored;
    return std::ranges::any_of(
        names, [&](const fs::path& name) { return fs::equivalent(file, folder / name, ignored); });
  });
}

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
    staged.commit([&](const FileNames& fresh) {
      const EarlierResult earlier(folder);
      const FileNames traces = earlier.traces(), replaced = united(earlier.reports(), fresh);
      const bool keeps_traces = holds_one_of(folder, traces, keeping.inputs);
      put_file_list(folder, entries_for(staged.path(), fresh, entries_for(folder, united(replaced, traces))));
      for (const fs::path& name : in_order_of_removal(keeps_traces ? replaced : united(replaced, traces)))
        fs::remove(folder / name);
      for (const fs::path& name : in_order_of_arrival(fresh)) staged.publish(name);
      earlier.remove_empty_parts();
      put_file_list(folder, keeps_traces ? entries_for(folder, traces) : Entries());
    });
  });
}

void save_report(Report& report, const fs::path& folder, const Keeping& keeping) {
  report.file = folder / kReportFiles[0];
  replace_result(folder, keeping,
                 [&](const fs::path& staged) { write_report_files(report, keeping.private_texts, staged); });
}

// A full disk or a missing guard may be why the job failed, and the reports must go all the same.
void withdraw_reports(const fs::path& folder) {
  const auto attempt = [](const auto& step) {
    try {
      step();
    } catch (const std::runtime_error&) {  // The job's own error is the one to show.
    }
  };
  with_folder_locked(folder, [&] {
    const EarlierResult earlier(folder);
    const FileNames reports = earlier.reports();
    if (reports.empty()) return;
    std::optional<FileNames> traces;
    attempt([&] {
      traces = earlier.traces();
      put_file_list(folder, entries_for(folder, united(reports, *traces)));
    });
    for (const fs::path& name : in_order_of_removal(reports)) attempt([&] { fs::remove(folder / name); });
    if (traces) attempt([&] { put_file_list(folder, entries_for(folder, *traces)); });
  });
}

}  // namespace firstdiff
