// Where tests find their data, and how much of each matrix they run.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace firstdiff::test {

std::filesystem::path fixtures_dir();
std::filesystem::path build_dir();

// True under `./dev test --full`: run whole matrices rather than the fixed sample.
bool full();

// The folders of fixtures/<kind>, by name, and those that only $FIRSTDIFF_EXTRA_DATA/<kind> has.
std::vector<std::filesystem::path> data_folders(const std::string& kind);

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, const std::string& content);

}  // namespace firstdiff::test
