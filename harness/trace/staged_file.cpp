#include "harness/trace/staged_file.h"

#include <unistd.h>

#include <cstring>
#include <fstream>

#include "core/error.h"

namespace firstdiff {

namespace fs = std::filesystem;

StagedFile::StagedFile(fs::path target)
    : target_(std::move(target)), temporary_(target_.string() + "." + std::to_string(getpid()) + ".partial") {
  std::error_code error;
  if (fs::exists(target_, error) && !fs::is_regular_file(target_, error)) {
    throw InputError(target_, "cannot be written: it is not a plain file");
  }
  fs::create_directories(fs::absolute(target_).parent_path(), error);
  if (error) throw InputError(target_, "cannot be written: " + error.message());
}

StagedFile::~StagedFile() {
  std::error_code ignored;
  fs::remove(temporary_, ignored);
}

void StagedFile::commit() {
  std::error_code error;
  fs::rename(temporary_, target_, error);
  if (error) throw InputError(target_, "cannot be written: " + error.message());
}

void write_whole_file(const fs::path& path, std::string_view content) {
  StagedFile file(path);
  std::ofstream out(file.path(), std::ios::binary);
  out << content;
  out.close();
  if (!out) throw InputError(path, std::string("cannot be written: ") + std::strerror(errno));
  file.commit();
}

}  // namespace firstdiff
