#include "tests/support/support.h"

#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>

namespace firstdiff::test {

namespace fs = std::filesystem;

fs::path fixtures_dir() { return fs::path(FIRSTDIFF_SOURCE_DIR) / "fixtures"; }

fs::path build_dir() { return FIRSTDIFF_BINARY_DIR; }

bool full() { return std::getenv("FIRSTDIFF_FULL") != nullptr; }

std::vector<fs::path> data_folders(const std::string& kind) {
  std::vector<fs::path> roots{fixtures_dir()};
  if (const char* extra = std::getenv("FIRSTDIFF_EXTRA_DATA")) roots.emplace_back(extra);
  std::map<std::string, fs::path> by_name;
  for (const fs::path& root : roots) {
    for (const auto& entry : fs::directory_iterator(root / kind)) {
      if (entry.is_directory()) by_name.emplace(entry.path().filename(), entry.path());
    }
  }
  std::vector<fs::path> folders;
  folders.reserve(by_name.size());
  for (const auto& [name, path] : by_name) folders.push_back(path);
  return folders;
}

std::string read_file(const fs::path& path) {
  std::ifstream in(path, std::ios::binary);
  if (!in) throw std::runtime_error("cannot read " + path.string());
  std::ostringstream content;
  content << in.rdbuf();
  return content.str();
}

void write_file(const fs::path& path, const std::string& content) {
  fs::remove(path);  // a copy of a read-only fixture is read-only too
  std::ofstream out(path, std::ios::binary);
  if (!(out << content)) throw std::runtime_error("cannot write " + path.string());
}

}  // namespace firstdiff::test
