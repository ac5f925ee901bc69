#include "core/platform/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>

#include "core/error.h"
#include "core/platform/system.h"

namespace firstdiff::platform {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() { return {errno, std::generic_category()}; }

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void keep_from_children(int descriptor) { fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status {};
  if (descriptor() < 0 || fstat(descriptor(), &status) != 0)
    throw InputError(path_, "cannot open: " + last_error().message());
  if (!S_ISREG(status.st_mode)) throw InputError(path_, "not a regular file");
  size_ = status.st_size;
}

fs::path InputFile::alias() const { return system::path_of(descriptor()); }

bool InputFile::read(uint64_t at, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got = pread(descriptor(), into.data(), into.size(), static_cast<off_t>(at));
    if (got == 0) return false;
    if (got < 0 && errno != EINTR) throw std::system_error(last_error());
    if (got < 0) continue;
    into = into.subspan(got);
    at += got;
  }
  return true;
}

LockFile LockFile::lock(const fs::path& path, std::error_code& error) {
  error.clear();
  for (;;) {
    Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
    if (file.number() < 0) {
      error = last_error();
      return {};
    }
    while (flock(file.number(), LOCK_EX) != 0 && errno == EINTR) continue;
    // The last holder may have removed the file, and a lock on a removed file keeps nobody out.
    struct stat held {};
    struct stat named {};
    if (fstat(file.number(), &held) != 0 || (stat(path.c_str(), &named) == 0 && named.st_ino == held.st_ino))
      return LockFile(std::move(file));
  }
}

LockFile LockFile::try_lock(const fs::path& path) {
  Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW));
  if (file.number() < 0 || flock(file.number(), LOCK_EX | LOCK_NB) != 0) return {};
  return LockFile(std::move(file));
}

fs::path make_private_folder(const fs::path& pattern, std::error_code& error) {
  std::string name = pattern;
  error = mkdtemp(name.data()) ? std::error_code() : last_error();
  return name;
}

bool is_own_folder(const fs::path& path) {
  struct stat about {};
  return lstat(path.c_str(), &about) == 0 && S_ISDIR(about.st_mode) && about.st_uid == geteuid();
}

void remove_empty_folder(const fs::path& path) { rmdir(path.c_str()); }

}  // namespace firstdiff::platform
