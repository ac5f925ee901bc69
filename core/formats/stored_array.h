// Where an array lies in a file, and how it is laid out there. Listing a file keeps nothing open, so any
// number of files can be listed and their arrays read later. Everything here throws InputError.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/formats/zip.h"
#include "core/tensor.h"

namespace firstdiff {

struct StoredArray {
  std::string name;
  std::string unreadable_type;  // if not empty, a type that has no DType, and what follows is unset
  DType dtype = DType::f32;
  Shape shape;
  bool big_endian = false;
  bool column_major = false;
  Extent extent;
  int64_t header_bytes = 0;  // of the unpacked extent, before the values
  std::string tapped_at;     // the file and line in the engine's source, if the array says
};

// A file of one array is named for it: <name>.npy, <name>.bin.
StoredArray list_npy(const std::filesystem::path& path);
StoredArray list_raw_f32(const std::filesystem::path& path);
std::vector<StoredArray> list_npz(const std::filesystem::path& path);
std::vector<StoredArray> list_safetensors(const std::filesystem::path& path);

// Row-major, in this machine's byte order.
Tensor read_array(const std::filesystem::path& path, const StoredArray& array);

// Axis i of the result is axis order[i] of `tensor`.
Tensor transposed(Tensor tensor, const std::vector<int>& order);

}  // namespace firstdiff
