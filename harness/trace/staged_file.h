// Files that are written in a hidden folder, so that earlier ones stay whole until these are.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string_view>

#include "core/temp_dir.h"

namespace firstdiff {

using FileNames = std::set<std::filesystem::path>;  // relative to a folder

// Tells from its content whether firstdiff wrote a plain file. If there is no such function, it wrote none.
using IsOurs = std::function<bool(const std::filesystem::path& file)>;

// Runs `work` while no other process is replacing files in the folder, after clearing away what a killed one
// left there. Calls for one folder must not nest.
void with_folder_locked(const std::filesystem::path& folder, const std::function<void()>& work);

// Throws InputError unless each name is free, or is an empty file or one of ours. Every commit checks this,
// but a job that takes long should also ask before it starts.
void require_replaceable(const std::filesystem::path& folder, const FileNames& names, const IsOurs& is_ours);

// Each file takes its place by a rename, so it is never seen in part. Of two processes, the one that commits
// last wins. Failures throw InputError.
class StagedFolder {
 public:
  explicit StagedFolder(std::filesystem::path target, IsOurs is_ours = {});  // makes the folder

  // For the new files, in subfolders too.
  const std::filesystem::path& path() const { return work_->path(); }

  // Locks the target, checks that every new file may take its place, and publishes each. A caller that needs
  // them in some order passes `publish_all`, which is given their names.
  void commit(const std::function<void(const FileNames&)>& publish_all = {});
  void publish(const std::filesystem::path& name) const;

 private:
  std::filesystem::path target_;
  IsOurs is_ours_;
  std::optional<TempDir> work_;
};

// Stages, and calls `fill`, which writes and commits. Errors name each file by the place that it was meant
// for.
void replace_files(const std::filesystem::path& folder, const IsOurs& is_ours,
                   const std::function<void(StagedFolder&)>& fill);

// The folder that a file is in. Throws InputError if the path cannot name a file.
std::filesystem::path folder_of(const std::filesystem::path& file);

class StagedFile {
 public:
  StagedFile(const std::filesystem::path& target, const IsOurs& is_ours);  // makes its folder

  std::filesystem::path path() const { return folder_.path() / target_.filename(); }
  const std::filesystem::path& target() const { return target_; }
  void commit() { folder_.commit(); }

 private:
  std::filesystem::path target_;
  StagedFolder folder_;
};

void write_whole_file(const std::filesystem::path& path, std::string_view content,
                      const IsOurs& is_ours = {});

}  // namespace firstdiff
