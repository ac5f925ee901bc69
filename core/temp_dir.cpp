// .firstdiff-KIND-XXXXXX holds `files`, and `lock`, which the owner keeps locked for as long as it lives.
#include "core/temp_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <vector>

#include "core/error.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

std::string name_pattern(const std::string& kind) { return ".firstdiff-" + kind + "-XXXXXX"; }

// The lock goes last, so that a removal which is cut short is taken up again.
void remove_root(const fs::path& root, int lock) {
  std::error_code error;
  fs::remove_all(root / "files", error);
  if (!error) unlink((root / "lock").c_str());
  close(lock);
  rmdir(root.c_str());
}

void sweep_root(const fs::path& root, const TempDir::Rescue& rescue) {
  struct stat about {};
  if (lstat(root.c_str(), &about) != 0 || !S_ISDIR(about.st_mode) || about.st_uid != geteuid()) return;
  const int lock = open((root / "lock").c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW);
  if (lock < 0) {
    rmdir(root.c_str());  // only if it is empty
    return;
  }
  try {
    if (flock(lock, LOCK_EX | LOCK_NB) == 0) {
      if (rescue) rescue(root / "files");
      return remove_root(root, lock);
    }
  } catch (const fs::filesystem_error&) {  // what cannot be rescued stays
  }
  close(lock);
}

void sweep(const fs::path& parent, const std::string& kind, const TempDir::Rescue& rescue) {
  const std::string pattern = name_pattern(kind), prefix = pattern.substr(0, pattern.rfind('-') + 1);
  std::vector<fs::path> roots;
  std::error_code error;
  for (fs::directory_iterator at(parent, error), end; !error && at != end; at.increment(error)) {
    const std::string name = at->path().filename();
    if (name.size() == pattern.size() && name.starts_with(prefix)) roots.push_back(at->path());
  }
  for (const fs::path& root : roots) sweep_root(root, rescue);
}

}  // namespace

TempDir::TempDir() {
  static std::once_flag swept;
  const fs::path parent = fs::temp_directory_path();
  std::call_once(swept, [&] { sweep(parent, "temp", nullptr); });
  create(parent, "temp");
}

TempDir::TempDir(const fs::path& parent, const std::string& kind, const Rescue& rescue) {
  sweep(parent, kind, rescue);
  create(parent, kind);
}

void TempDir::create(const fs::path& parent, const std::string& kind) {
  int code = ENOENT;
  // Until it is locked, another process may sweep it away.
  for (int attempt = 0; attempt < 8 && code == ENOENT; ++attempt) {
    std::string root = parent / name_pattern(kind);
    if (!mkdtemp(root.data())) {
      code = errno;
      break;
    }
    path_ = fs::path(root) / "files";
    lock_ = open((root + "/lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (lock_ >= 0) flock(lock_, LOCK_EX);  // where there are no locks, nothing is swept either
    if (lock_ >= 0 && access((root + "/lock").c_str(), F_OK) == 0 && mkdir(path_.c_str(), 0777) == 0) return;
    code = errno;
    remove_root(root, lock_);
  }
  throw InputError(parent, "cannot make a folder here: " + std::generic_category().message(code));
}

TempDir::~TempDir() {
  if (path_.empty()) {
    close(lock_);
  } else {
    remove_root(path_.parent_path(), lock_);
  }
}

}  // namespace firstdiff
