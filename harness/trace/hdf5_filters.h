// HDF5's filters for one chunk: Fletcher-32, shuffle and gzip. They are undone here, since the library's own
// can crash on a damaged chunk, and run on one thread at a time.
#pragma once

#include "harness/trace/hdf5.h"

namespace firstdiff::hdf5 {

constexpr int64_t kChecksumBytes = 4;

uint32_t fletcher32(std::span<const std::byte> bytes);
bool ends_in_its_checksum(std::span<const std::byte> chunk);

// What the filters can make of so many bytes. Values that do not compress grow a little.
constexpr size_t most_filtered_bytes(size_t bytes) { return bytes + bytes / 8 + 1024; }

// The filters are in the order in which they were applied. False if the chunk is damaged, or does not fill
// `into` exactly.
bool undo_filters(std::vector<std::byte> chunk, std::span<const H5Z_filter_t> filters, size_t value_bytes,
                  std::span<std::byte> into);

}  // namespace firstdiff::hdf5
