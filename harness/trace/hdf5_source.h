// A trace file that is open for reading, both by HDF5 and directly.
#pragma once

#include "harness/trace/hdf5.h"

namespace firstdiff::hdf5 {

class Source {
 public:
  explicit Source(std::filesystem::path path);  // throws InputError
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  ~Source();

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }
  void read(uint64_t at, std::span<std::byte> into) const;  // on any thread; throws Error
  Id open() const;                                          // as an HDF5 file, which this must outlive

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  uint64_t size_ = 0;
};

// Where the chunk at `start` lies in the Source that the dataset is from. `room` is as large as the chunk.
// Nothing if HDF5 does not fetch it in one piece.
std::optional<uint64_t> locate_chunk(hid_t dataset, const hsize_t* start, std::span<std::byte> room);

}  // namespace firstdiff::hdf5
