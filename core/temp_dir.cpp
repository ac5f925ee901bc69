#include "core/temp_dir.h"

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "core/error.h"

namespace firstdiff {

TempDir::TempDir(const std::filesystem::path& parent) {
  std::string name = parent / "firstdiff-XXXXXX";
  if (!mkdtemp(name.data())) {
    throw InputError(parent, "cannot make a folder here: " + std::generic_category().message(errno));
  }
  path_ = name;
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace firstdiff
