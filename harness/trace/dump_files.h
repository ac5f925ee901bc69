// Which files of a dump folder hold which step. The first two functions throw InputError for a file that
// looks as if it holds tensors but would not be read.
#pragma once

#include <filesystem>
#include <map>
#include <vector>

#include "harness/trace/dump_mapping.h"

namespace firstdiff {

// N.safetensors, N.npz or the folder N, by step. A step may be missing.
std::map<int, std::filesystem::path> find_steps(const std::filesystem::path& folder, int steps);

// The .npy and .bin files of a step's folder that the mapping does not ignore, in order of name.
std::vector<std::filesystem::path> find_arrays(const std::filesystem::path& folder, const Mapping& mapping);

// Of a folder that is no dump itself: the dumps in it, in the order of the numbers in their names.
std::vector<std::filesystem::path> find_ranks(const std::filesystem::path& folder);

}  // namespace firstdiff
