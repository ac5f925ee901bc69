// Files that are written in a hidden folder, so that earlier ones stay whole until these are.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string_view>

#include "core/temp_dir.h"

namespace firstdiff {

// Whenever the process is killed, the folder shows all of the earlier files or all of the new ones. Files
// with other names are never touched. Failures throw InputError.
class StagedFolder {
 public:
  explicit StagedFolder(std::filesystem::path target);  // makes it, and clears up after killed processes

  const std::filesystem::path& path() const { return fresh_; }  // for the new files, in subfolders too
  void drop(const std::filesystem::path& name);  // an earlier file that is to go with no successor
  void commit();

 private:
  void switch_over(const std::set<std::filesystem::path>& names);

  std::filesystem::path target_;
  TempDir work_;
  std::filesystem::path fresh_;
  std::set<std::filesystem::path> dropped_;
};

// Stages, fills and commits. Errors name each file by the place that it was meant for.
void replace_files(const std::filesystem::path& folder, const std::function<void(StagedFolder&)>& fill);

class StagedFile {
 public:
  explicit StagedFile(const std::filesystem::path& target);  // makes its folder

  std::filesystem::path path() const { return folder_.path() / target_.filename(); }
  const std::filesystem::path& target() const { return target_; }
  void commit() { folder_.commit(); }

 private:
  std::filesystem::path target_;
  StagedFolder folder_;
};

void write_whole_file(const std::filesystem::path& path, std::string_view content);

}  // namespace firstdiff
