// No system call replaces several files at once, but one replaces a link. So each name briefly becomes a link
// to current/NAME, where `current` leads to `old`, which has the earlier files. Then `current` is turned to
// `new`, and each link is replaced by the file that it leads to. No other step changes what a name holds.
#include "harness/trace/staged_file.h"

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

const fs::path& replaceable(const fs::path& file) {
  std::error_code ignored;
  if (!file.has_filename() || (fs::exists(file, ignored) && !fs::is_regular_file(file, ignored)))
    throw InputError(file, "cannot be written: it is not a plain file");
  return file;
}

std::set<fs::path> files_below(const fs::path& folder) {
  std::set<fs::path> names;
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
  std::set<fs::path> names = files_below(work / "old");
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
bool keep_earlier(const fs::path& work, const std::set<fs::path>& names) {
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

StagedFolder::StagedFolder(fs::path target)
    : target_(std::move(target)), work_(made(target_), "out", settle), fresh_(made(work_.path() / "new")) {}

void StagedFolder::drop(const fs::path& name) {
  std::error_code ignored;
  if (fs::is_regular_file(target_ / name, ignored)) dropped_.insert(name);
}

void StagedFolder::commit() {
  try {
    std::set<fs::path> names = files_below(fresh_);
    names.insert(dropped_.begin(), dropped_.end());
    for (const fs::path& name : names) made(replaceable(target_ / name).parent_path());
    if (names.size() > 1 && keep_earlier(work_.path(), names)) return switch_over(names);
    // Without links, the best that can be done is never to show old and new files side by side.
    for (const fs::path& name : names.size() > 1 ? names : dropped_) fs::remove(target_ / name);
    for (const fs::path& name : files_below(fresh_)) fs::rename(fresh_ / name, target_ / name);
  } catch (const fs::filesystem_error& error) {
    throw InputError(target_, "cannot be written: " + error.code().message());
  }
}

void StagedFolder::switch_over(const std::set<fs::path>& names) {
  const fs::path work = work_.path();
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
    work_.abandon();  // some links still lead there
    throw;
  }
  if (failure) std::rethrow_exception(failure);
}

void replace_files(const fs::path& folder, const std::function<void(StagedFolder&)>& fill) {
  StagedFolder staged(folder);
  try {
    fill(staged);
  } catch (const InputError& error) {
    const std::string message = error.what(), hidden = staged.path() / "";
    if (!message.starts_with(hidden)) throw;
    throw InputError((folder / "").string() + message.substr(hidden.size()));
  }
  staged.commit();
}

StagedFile::StagedFile(const fs::path& target)
    : target_(replaceable(target)), folder_(target.has_parent_path() ? target.parent_path() : ".") {}

void write_whole_file(const fs::path& path, std::string_view content) {
  StagedFile file(path);
  std::ofstream out(file.path(), std::ios::binary);
  out << content;
  out.close();
  if (!out) throw InputError(path, std::string("cannot be written: ") + std::strerror(errno));
  file.commit();
}

}  // namespace firstdiff
