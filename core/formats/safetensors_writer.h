#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace firstdiff {

// Writes a safetensors file piece by piece, so that no tensor has to fit in memory. A file that was not
// finished is shorter than its header says, and the reader refuses it. Failures to write throw InputError.
class SafetensorsWriter {
 public:
  struct Entry {
    std::string name;
    DType dtype = DType::f32;
    Shape shape;
    std::string type;  // the name in the header, for another type of the same size as `dtype`: "U8"
  };

  SafetensorsWriter(std::filesystem::path path, const std::vector<Entry>& entries);

  void append(std::span<const std::byte> bytes);  // the data of the entries, in their order
  void finish();

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  void write(std::span<const std::byte> bytes);
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, Closer> file_;
  int64_t remaining_ = 0;  // bytes of data
};

}  // namespace firstdiff
