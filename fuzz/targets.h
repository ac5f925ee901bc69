// The parsers that we wrote, in five groups. libFuzzer drives them (see `run`), and the tests replay their
// seeds.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace firstdiff::fuzz {

// An input's first byte says what it is. The rest is one or more files, with this between them.
constexpr std::string_view kNextFile = "\n=====\n";

struct Target {
  std::string name;
  // Writes the input into `scratch`, reads it and uses what it holds. Any outcome but a return or an
  // InputError is a finding.
  void (*read)(std::string_view input, const std::filesystem::path& scratch);
  std::vector<std::string> (*seeds)();  // made from the fixtures; none is refused
};

const std::vector<Target>& targets();

std::vector<std::string> gguf_seeds();
std::vector<std::string> safetensors_seeds();
std::vector<std::string> quantised_seeds();
std::vector<std::string> numpy_seeds();
std::vector<std::string> text_seeds();

// The oracles that have a file of this name, in the order of their names.
std::vector<std::filesystem::path> oracles_with(const std::string& file);

}  // namespace firstdiff::fuzz
