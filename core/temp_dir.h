#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "core/platform/files.h"

namespace firstdiff {

// A new, private folder, which is removed with its content. If its process is killed, it is removed by the
// next process that makes one in the same place.
class TempDir {
 public:
  // Is given the path() of each folder that a killed process left, before that is removed.
  using Rescue = std::function<void(const std::filesystem::path&)>;

  TempDir();  // in the system's temporary folder
  // Only folders of the same `kind`, which becomes part of their names, are rescued and removed.
  explicit TempDir(const std::filesystem::path& parent, const std::string& kind = "temp",
                   const Rescue& rescue = nullptr);
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::filesystem::path& path() const { return path_; }

 private:
  void create(const std::filesystem::path& parent, const std::string& kind);

  std::filesystem::path path_;
  platform::LockFile lock_;
};

}  // namespace firstdiff
