#include "harness/trace/hdf5_filters.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>

#include "core/simd.h"

namespace firstdiff::hdf5 {
namespace {

// Of 16-bit words w: a = Σ w and b = Σ (the running a), each folded into 1..65535 unless it is 0. HDF5 reads
// the words as big-endian, which modulo 65535 only swaps the bytes of the sums.
// An odd byte at the end is a word with a zero.
FIRSTDIFF_ALSO_AVX2 uint32_t sum_of_words(std::span<const std::byte> bytes) {
  using Sums = uint32_t __attribute__((vector_size(32)));
  constexpr size_t kLanes = 16, kRounds = 256;  // a lane's b stays under 2^32
  const auto fold = [](uint64_t sum) { return sum == 0 ? 0 : (sum - 1) % 65535 + 1; };
  uint64_t a = 0, b = 0;
  while (const size_t rounds = std::min(kRounds, bytes.size() / sizeof(Sums))) {
    Sums even_a{}, even_b{}, odd_a{}, odd_b{}, pairs;
    for (size_t i = 0; i < rounds; ++i) {
      std::memcpy(&pairs, bytes.data() + i * sizeof(Sums), sizeof(Sums));
      even_b += even_a += pairs & 0xffff;
      odd_b += odd_a += pairs >> 16;
    }
    b += a * rounds * kLanes;
    for (size_t i = 0; i < kLanes / 2; ++i) {
      a += uint64_t{even_a[i]} + odd_a[i];
      b += kLanes * (uint64_t{even_b[i]} + odd_b[i]) - 2 * i * even_a[i] - (2 * i + 1) * odd_a[i];
    }
    a = fold(a);
    b = fold(b);
    bytes = bytes.subspan(rounds * sizeof(Sums));
  }
  for (size_t at = 0; at + 1 < bytes.size(); at += 2)
    b += a += std::to_integer<uint64_t>(bytes[at]) | std::to_integer<uint64_t>(bytes[at + 1]) << 8;
  if (bytes.size() % 2 != 0) b += a += std::to_integer<uint64_t>(bytes.back());
  return __builtin_bswap32(fold(a) << 16 | fold(b));
}

// Shuffling puts the first byte of every value first, then the second, and so on.
std::vector<std::byte> unshuffled(const std::vector<std::byte>& bytes, size_t value_bytes) {
  std::vector<std::byte> values = bytes;
  const size_t count = bytes.size() / value_bytes;
  for (size_t byte = 0; byte < value_bytes; ++byte) {
    for (size_t i = 0; i < count; ++i) values[i * value_bytes + byte] = bytes[byte * count + i];
  }
  return values;
}

}  // namespace

uint32_t fletcher32(std::span<const std::byte> bytes) { return sum_of_words(bytes); }

bool ends_in_its_checksum(std::span<const std::byte> chunk) {
  if (std::ssize(chunk) < kChecksumBytes) return false;
  uint32_t sum = 0;
  std::memcpy(&sum, chunk.last(kChecksumBytes).data(), kChecksumBytes);
  return sum == fletcher32(chunk.first(chunk.size() - kChecksumBytes));
}

bool undo_filters(std::vector<std::byte> chunk, std::span<const H5Z_filter_t> filters, size_t value_bytes,
                  std::span<std::byte> into) {
  for (size_t i = filters.size(); i-- > 0;) {
    if (filters[i] == H5Z_FILTER_FLETCHER32) {
      if (!ends_in_its_checksum(chunk)) return false;
      chunk.resize(chunk.size() - kChecksumBytes);
    } else if (filters[i] == H5Z_FILTER_SHUFFLE) {
      chunk = unshuffled(chunk, value_bytes);
    } else {
      std::vector<std::byte> inflated(most_filtered_bytes(into.size()));
      uLongf size = inflated.size();
      if (uncompress(reinterpret_cast<Bytef*>(inflated.data()), &size,
                     reinterpret_cast<const Bytef*>(chunk.data()), chunk.size()) != Z_OK)
        return false;
      inflated.resize(size);
      chunk = std::move(inflated);
    }
  }
  if (chunk.size() != into.size()) return false;
  std::ranges::copy(chunk, into.begin());
  return true;
}

}  // namespace firstdiff::hdf5
