#pragma once

#include <filesystem>
#include <string_view>

namespace firstdiff {

// A file that is written under a temporary name, so that an earlier one stays whole until this one is.
class StagedFile {
 public:
  explicit StagedFile(std::filesystem::path target);  // makes its folder
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile();

  const std::filesystem::path& path() const { return temporary_; }
  const std::filesystem::path& target() const { return target_; }
  void commit();

 private:
  std::filesystem::path target_, temporary_;
};

void write_whole_file(const std::filesystem::path& path, std::string_view content);

}  // namespace firstdiff
