#include "harness/trace/staged_file.h"

#include <cerrno>
#include <cstring>
#include <fstream>

#include "core/error.h"
#include "core/platform/files.h"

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
    std::error_code ignored;
    lock_ = platform::LockFile::lock(file_, ignored);
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() {
    std::error_code ignored;
    if (lock_) fs::remove(file_, ignored);
  }

 private:
  fs::path file_;
  platform::LockFile lock_;
};

FileNames files_below(const fs::path& folder) {
  FileNames names;
  if (!is_there(folder)) return names;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!fs::is_directory(entry.symlink_status())) names.insert(entry.path().lexically_relative(folder));
  }
  return names;
}

// Earlier releases replaced a result through links to `current`, which leads to the folder `old` or `new`. If
// one was killed then, its hidden folder has the only copy of the files, and they take the links' places.
void rescue_linked_files(const fs::path& work) {
  if (!fs::is_symlink(work / "current")) return;
  FileNames names = files_below(work / "old");
  names.merge(files_below(work / "new"));
  for (const fs::path& name : names) {
    const fs::path link = work.parent_path().parent_path() / name, file = work / "current" / name;
    if (!fs::is_symlink(link) ||
        fs::read_symlink(link) != fs::relative(work, link.parent_path()) / "current" / name)
      continue;
    if (is_there(file)) {
      fs::rename(file, link);
    } else {
      fs::remove(link);
    }
  }
}

}  // namespace

void with_folder_locked(const fs::path& folder, const std::function<void()>& work) {
  const FolderLock lock(folder);
  try {
    const TempDir sweeping(folder, "out", rescue_linked_files);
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
  work_.emplace(target_, "out", rescue_linked_files);
}

void StagedFolder::commit(const std::function<void(const FileNames&)>& publish_all) {
  try {
    with_folder_locked(target_, [&] {
      const FileNames names = files_below(path());
      for (const fs::path& name : names) check_replaceable(target_ / name, is_ours_);
      for (const fs::path& name : names) made((target_ / name).parent_path());
      if (publish_all) return publish_all(names);
      for (const fs::path& name : names) publish(name);
    });
  } catch (const fs::filesystem_error& error) {
    throw InputError(target_, "cannot be written: " + error.code().message());
  }
}

void StagedFolder::publish(const fs::path& name) const { fs::rename(path() / name, target_ / name); }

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
