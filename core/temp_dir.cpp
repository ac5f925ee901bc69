// .firstdiff-KIND-XXXXXX holds `files`, and `lock`, which the owner keeps locked for as long as it lives.
#include "core/temp_dir.h"

#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "core/error.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

std::string name_pattern(const std::string& kind) { return ".firstdiff-" + kind + "-XXXXXX"; }

// The lock goes last, so that a removal which is cut short is taken up again.
void remove_root(const fs::path& root, platform::LockFile lock) {
  std::error_code error;
  fs::remove_all(root / "files", error);
  if (!error) fs::remove(root / "lock", error);
  lock = {};  // NFS keeps a removed file in its folder for as long as it is open.
  platform::remove_empty_folder(root);
}

void sweep_root(const fs::path& root, const TempDir::Rescue& rescue) {
  if (!platform::is_own_folder(root)) return;
  platform::LockFile lock = platform::LockFile::try_lock(root / "lock");
  if (!lock) return platform::remove_empty_folder(root);
  try {
    if (rescue) rescue(root / "files");
    remove_root(root, std::move(lock));
  } catch (const fs::filesystem_error&) {  // What cannot be rescued stays.
  }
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
  std::error_code error = make_error_code(std::errc::no_such_file_or_directory);
  // Until it is locked, another process may sweep it away.
  for (int attempt = 0; attempt < 8 && error == std::errc::no_such_file_or_directory; ++attempt) {
    const fs::path root = platform::make_private_folder(parent / name_pattern(kind), error);
    if (error) break;
    path_ = root / "files";
    lock_ = platform::LockFile::lock(root / "lock", error);
    if (!error) fs::create_directory(path_, error);
    if (!error) return;
    remove_root(root, std::move(lock_));
  }
  throw InputError(parent, "cannot make a folder here: " + error.message());
}

TempDir::~TempDir() { remove_root(path_.parent_path(), std::move(lock_)); }

}  // namespace firstdiff
