#pragma once

#include <gmock/gmock.h>

#include "core/error.h"
#include "harness/jobs/model_source.h"
#include "harness/jobs/run.h"
#include "harness/scenario/builtin.h"
#include "harness/trace/hdf5_trace.h"
#include "tests/core/edit.h"
#include "tests/support/support.h"

namespace firstdiff::test {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;

inline Launcher launcher_of(const std::string& engine, const Capture& capture = {},
                            const std::string& fault = "") {
  return Launcher(
      {.home = build_dir() / "lib/firstdiff", .engine = engine, .fault = fault, .capture = capture});
}

// What a user sees below a folder: each file that is not hidden, by name.
inline std::map<std::string, std::string> visible_files(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (fs::recursive_directory_iterator at(folder), end; at != end; ++at) {
    if (at->path().filename().string().starts_with('.')) {
      at.disable_recursion_pending();
    } else if (at->is_regular_file()) {
      files[at->path().lexically_relative(folder)] = read_file(*at);
    }
  }
  return files;
}

// Hidden files and links.
inline std::vector<std::string> leftovers(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_symlink() || entry.path().filename().string().starts_with('.'))
      names.push_back(entry.path());
  }
  return names;
}

}  // namespace firstdiff::test
