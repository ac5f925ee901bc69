// No system call replaces several files at once, but one replaces a link. So each name briefly becomes a link
// to current/NAME, where `current` leads to `old`, which has the earlier files. Then `current` is turned to
// `new`, and each link is replaced by the file that it leads to. No other step changes what a name holds.
#include "harness/trace/staged_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "core/error.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

const fs::path& made(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw InputError(folder, "cannot be made: " + error.message());
  return folder;
}

// An empty file has nothing to lose, and mktemp and a shell's redirection make one.
void check_replaceable(const fs::path& file, const IsOurs& is_ours) {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(file, ignored);
  if (!fs::exists(status)) return;
  if (fs::is_symlink(status))
    throw InputError(file, "cannot be written: it is a link; remove it, or choose another --out");
  if (!fs::is_regular_file(status)) throw InputError(file, "cannot be written: it is not a plain file");
  if (fs::file_size(file, ignored) == 0 || (is_ours && is_ours(file))) return;
  throw InputError(
      file,
      "will not be replaced, since it is not an earlier output of firstdiff of this kind; move it, "
      "or choose another --out");
}

// The lock file is there only while it is held. Where none can be made or locked, the work goes on without.
class FolderLock {
 public:
  explicit FolderLock(const fs::path& folder) : file_(folder / ".firstdiff-lock") {
    for (;; close(descriptor_)) {
      descriptor_ = open(file_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
      if (descriptor_ < 0) return;
      while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) continue;
      // The last holder removes the file, and a lock on a removed file keeps nobody out.
      struct stat held {
      }, named{};
      if (fstat(descriptor_, &held) != 0) return;
      if (stat(file_.c_str(), &named) == 0 && named.st_ino == held.st_ino) return;
    }
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() {
    if (descriptor_ < 0) return;
    unlink(file_.c_str());
    close(descriptor_);
  }

 private:
  fs::path file_;
  int descriptor_ = -1;
};

FileNames files_below(const fs::path& folder) {
  FileNames names;
  if (!is_there(folder)) return names;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!fs::is_directory(entry.symlink_status())) names.insert(entry.path().lexically_relative(folder));
  }
  return names;
}

fs::path target_of(const fs::path& work) { return work.parent_path().parent_path(); }

fs::path way_to_current(const fs::path& work, const fs::path& name) {
  return fs::relative(work, (target_of(work) / name).parent_path()) / "current" / name;
}

void put_link(const fs::path& work, const fs::path& to, const fs::path& link) {
  fs::create_symlink(to, work / "link");
  fs::rename(work / "link", link);
}

// Leaves plain files, whichever way `current` leads and however far a killed process had come.
void settle(const fs::path& work) {
  if (!is_there(work / "current")) return;
  FileNames names = files_below(work / "old");
  names.merge(files_below(work / "new"));
  for (const fs::path& name : names) {
    const fs::path link = target_of(work) / name, file = work / "current" / name;
    if (!fs::is_symlink(link) || fs::read_symlink(link) != way_to_current(work, name)) continue;
    if (is_there(file)) {
      fs::rename(file, link);
    } else {
      fs::remove(link);
    }
  }
}

// False if this file system has no links.
bool keep_earlier(const fs::path& work, const FileNames& names) {
  try {
    for (const fs::path& name : names) {
      made((work / "old" / name).parent_path());
      if (is_there(target_of(work) / name)) fs::create_hard_link(target_of(work) / name, work / "old" / name);
    }
    fs::create_symlink("old", work / "current");
    return true;
  } catch (const fs::filesystem_error& error) {
    using enum std::errc;
    const std::error_code code = error.code();
    if (code == operation_not_permitted || code == not_supported || code == function_not_supported)
      return false;
    throw;
  }
}

}  // namespace

void with_folder_locked(const fs::path& folder, const std::function<void()>& work) {
  const FolderLock lock(folder);
  try {
    const TempDir sweeping(folder, "out", settle);
  } catch (const InputError&) {  // it has swept by then, and `work` may need no new folder
  }
  work();
}

void require_replaceable(const fs::path& folder, const FileNames& names, const IsOurs& is_ours) {
  with_folder_locked(folder, [&] {
    std::error_code ignored;
    for (const fs::path& name : names) {
      const fs::path parent = (folder / name).parent_path();
      if (fs::exists(parent, ignored)) made(parent);  // it may be a file
      check_replaceable(folder / name, is_ours);
    }
  });
}

StagedFolder::StagedFolder(fs::path target, IsOurs is_ours)
    : target_(std::move(target)), is_ours_(std::move(is_ours)) {
  const FolderLock lock(made(target_));
  fresh_ = made(work_.emplace(target_, "out", settle).path() / "new");
}

void StagedFolder::commit(const Stale& stale) {
  try {
    with_folder_locked(target_, [&] { replace(stale ? stale() : FileNames()); });
  } catch (const fs::filesystem_error& error) {
    throw InputError(target_, "cannot be written: " + error.code().message());
  }
}

void StagedFolder::replace(const FileNames& dropped) {
  FileNames names = files_below(fresh_);
  for (const fs::path& name : names) check_replaceable(target_ / name, is_ours_);
  for (const fs::path& name : names) made((target_ / name).parent_path());
  names.insert(dropped.begin(), dropped.end());
  if (names.size() > 1 && keep_earlier(work_->path(), names)) {
    switch_over(names);
  } else {
    // Without links, the best that can be done is never to show old and new files side by side.
    for (const fs::path& name : names.size() > 1 ? names : dropped) fs::remove(target_ / name);
    for (const fs::path& name : files_below(fresh_)) fs::rename(fresh_ / name, target_ / name);
  }
  for (const fs::path& name : dropped) {
    if (name.has_parent_path()) rmdir((target_ / name.parent_path()).c_str());  // only if it is empty
  }
}

void StagedFolder::switch_over(const FileNames& names) {
  const fs::path work = work_->path();
  std::exception_ptr failure;
  try {
    // Whoever may read the folder must be able to follow the links.
    fs::permissions(work.parent_path(), fs::perms::group_exec | fs::perms::others_exec,
                    fs::perm_options::add);
    for (const fs::path& name : names) put_link(work, way_to_current(work, name), target_ / name);
    put_link(work, "new", work / "current");
  } catch (...) {
    failure = std::current_exception();
  }
  try {
    settle(work);
  } catch (...) {
    work_->abandon();  // some links still lead there
    throw;
  }
  if (failure) std::rethrow_exception(failure);
}

void replace_files(const fs::path& folder, const IsOurs& is_ours,
                   const std::function<void(StagedFolder&)>& fill) {
  StagedFolder staged(folder, is_ours);
  try {
    fill(staged);
  } catch (const InputError& error) {
    const std::string message = error.what(), hidden = staged.path() / "";
    if (!message.starts_with(hidden)) throw;
    throw InputError((folder / "").string() + message.substr(hidden.size()));
  }
}

fs::path folder_of(const fs::path& file) {
  if (!file.has_filename()) throw InputError(file, "cannot be written: it is not a plain file");
  return file.has_parent_path() ? file.parent_path() : ".";
}

StagedFile::StagedFile(const fs::path& target, const IsOurs& is_ours)
    : target_(target), folder_(folder_of(target), is_ours) {}

void write_whole_file(const fs::path& path, std::string_view content, const IsOurs& is_ours) {
  StagedFile file(path, is_ours);
  std::ofstream out(file.path(), std::ios::binary);
  out << content;
  out.close();
  if (!out) throw InputError(path, std::string("cannot be written: ") + std::strerror(errno));
  file.commit();
}

}  // namespace firstdiff
