// Whichever way a trace is read, it must give the same values.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "harness/trace/trace.h"

namespace firstdiff::test {

inline std::vector<std::byte> rows_of(Tensor whole, int64_t width, int64_t first, int64_t count) {
  whole.bytes.resize(byte_size(whole.dtype, (first + count) * width));
  return {whole.bytes.begin() + byte_size(whole.dtype, first * width), whole.bytes.end()};
}

// In its own rows and in others that cut across them: at the start, in the middle, and over the end.
inline void expect_parts_of(const Tensor& whole, Trace::Reader& reader, const TensorKey& key) {
  for (const int64_t width : {whole.view().row_elements(), int64_t{7}}) {
    const int64_t rows = element_count(whole.shape) / width;
    for (const auto [first, end] :
         {Trace::Rows{0, 1}, {rows / 3, rows / 3}, {rows / 3, rows - rows / 3}, {rows / 2, rows + 2}}) {
      const Tensor part = reader.read_rows(key, width, first, end - first);
      ASSERT_EQ(std::pair(part.dtype, part.shape), std::pair(whole.dtype, Shape{end - first, width}));
      ASSERT_TRUE(part.bytes == rows_of(whole, width, first, end - first))
          << name_of(key.id) << " from " << first;
      if (first == end) continue;
      const TensorView some = reader.view_rows(key, width, first, end - first);
      ASSERT_TRUE(some.rows() >= 1 && some.rows() <= end - first);
      ASSERT_TRUE(std::ranges::equal(some.bytes, rows_of(whole, width, first, some.rows())))
          << name_of(key.id);
    }
  }
}

inline std::vector<Trace::Rows> rows_that_differ(const Tensor& before, const Tensor& now) {
  const TensorView old = before.view(), fresh = now.view();
  std::vector<Trace::Rows> all;
  for (int64_t row = 0; row < fresh.rows(); ++row) {
    if (old.bytes.empty() || old.dtype != fresh.dtype || row >= old.rows() ||
        !std::ranges::equal(old.slice_rows(row, 1).bytes, fresh.slice_rows(row, 1).bytes))
      all.push_back({row, row + 1});
  }
  return merged(all, fresh.rows());
}

inline void expect_parts_and_changes_to_fit_the_whole(const Trace& trace) {
  const auto reader = trace.reader();
  std::map<std::pair<TensorId, int>, Tensor> last;
  for (const auto& [key, shape] : trace.shapes()) {
    const Tensor whole = trace.read(key), before = std::exchange(last[{key.id, key.seq}], whole);
    expect_parts_of(whole, *reader, key);
    if (common_kind(key.id.stage) != StageKind::cache) continue;
    ASSERT_TRUE(reader->changed_rows(key, whole.view().row_elements()) == rows_that_differ(before, whole))
        << name_of(key.id) << " in event " << key.event;
  }
}

}  // namespace firstdiff::test
