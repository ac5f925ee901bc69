// Tiny checkpoints with outputs from other implementations; see fixtures/README.md.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace firstdiff::test {

struct Oracle {
  std::string name;
  std::filesystem::path model;     // a Hugging Face folder or a GGUF file
  std::filesystem::path expected;  // expected.h5
};

std::vector<Oracle> oracles();
Oracle oracle(const std::string& name);

// A whole dataset, flattened.
std::vector<double> read_dataset(const std::filesystem::path& file, const std::string& name);

struct Dataset {
  std::vector<double> values;
  bool is_float64 = false;
};

// Every dataset under a group, by its path within that group.
std::map<std::string, Dataset> read_group(const std::filesystem::path& file, const std::string& group);

}  // namespace firstdiff::test
