// Traces that are written and read a few rows at a time.
#include "tests/support/rows.h"

#include <numeric>

#include "harness/trace/hdf5.h"
#include "reference/schema.h"
#include "tests/files/rig.h"
#include "tests/support/oracle.h"

namespace firstdiff::test {
namespace {

class ByRows : public testing::Test {
 protected:
  static constexpr TensorId kOutput{0, Stage::output}, kKeys{0, Stage::k_cache};

  // Every value is another, from `start` up.
  Tensor counting(TensorId id, int64_t rows, double start = 0) const {
    Shape shape = table.at(id).row;
    shape.insert(shape.begin(), rows);
    std::vector<double> values(element_count(shape));
    std::iota(values.begin(), values.end(), start);
    return Tensor::from_values(DType::f64, shape, values);
  }

  void finish(int events) {
    TraceHeader header{"rows", "", "cpu", Precision::of(DType::f64)};
    while (header.steps < events) header.events.push_back({header.steps++, Op::eval(0, {1})});
    sink->finish(header);
  }

  void damage(double value) const {
    std::string bytes = read_file(path);
    bytes.at(bytes.find(bytes_of(value, value + 1))) ^= 1;
    write_file(path, bytes);
  }

  const Schema table = reference::schema_of(open_model("tiny:llama"));
  const int64_t width = table.at(kOutput).width(), key_width = table.at(kKeys).width();
  const TempDir dir;
  const fs::path path = dir.path() / "t.h5";
  const std::unique_ptr<TraceSink> sink = create_hdf5_trace(path, table);
};

TEST_F(ByRows, TwoSequencesTakeTurnsAndAnUnfinishedTensorIsLeftOut) {
  const Tensor tensors[]{counting(kOutput, 300), counting(kOutput, 300, 0.5)};
  for (int first = 0; first < 300; first += 100) {
    for (const int seq : {0, 1})
      sink->add_rows({0, seq, kOutput}, first, 300, tensors[seq].view().slice_rows(first, 100));
  }
  sink->add_rows({1, 0, kOutput}, 0, 5000, tensors[0].view());
  sink->add_rows({1, 0, {1, Stage::output}}, 0, 5000, tensors[0].view());
  EXPECT_THROW(sink->add_rows({1, 0, kOutput}, 600, 5000, tensors[0].view()), std::logic_error);
  finish(2);
  const auto trace = open_hdf5_trace(path);
  ASSERT_EQ(trace->shapes().size(), 2);
  for (const int seq : {0, 1}) EXPECT_TRUE(trace->read({0, seq, kOutput}).bytes == tensors[seq].bytes);
  expect_parts_and_changes_to_fit_the_whole(*trace);
}

// A damaged chunk shows whether it is read. There are too many for HDF5 1.10 to list.
TEST_F(ByRows, OnlyTheRowsAskedForAreReadAndThoseAreVerified) {
  const int64_t rows = 140 * (1 << 16) / byte_size(DType::f64, width);
  const Tensor whole = counting(kOutput, rows);
  sink->add({0, 0, kOutput}, whole.view());
  finish(1);
  const int64_t middle = rows / 2 * width;
  damage(static_cast<double>(middle));
  const auto trace = open_hdf5_trace(path);
  const auto reader = trace->reader();
  for (const int64_t first : {int64_t{0}, rows - 300})
    EXPECT_TRUE(reader->read_rows({0, 0, kOutput}, width, first, 300).bytes ==
                rows_of(whole, width, first, 300));
  EXPECT_THAT(input_error([&] {
                reader->read_rows({0, 0, kOutput}, width, rows / 2, 1);
              }),
              HasSubstr("checksum"));
}

TEST_F(ByRows, ACachesNewRowIsReadWithoutTheStepsBefore) {
  constexpr int kPrompt = 1000, kSteps = 50;
  const Tensor caches[]{counting(kKeys, kPrompt + kSteps), counting(kKeys, kPrompt + kSteps, 0.5)};
  for (int event = 0; event < kSteps; ++event) {
    for (const int seq : {0, 1})
      sink->add({event, seq, kKeys}, caches[seq].view().slice_rows(0, kPrompt + event));
  }
  finish(kSteps);
  damage(2);
  const auto trace = open_hdf5_trace(path);
  const auto reader = trace->reader();
  const TensorKey key{40, 0, kKeys};
  const std::vector<StoredRows> changes = reader->read_changes(key);
  ASSERT_EQ(changes.size(), 1);
  EXPECT_EQ(changes[0].first, kPrompt + 39);
  EXPECT_TRUE(std::ranges::equal(changes[0].values.bytes, rows_of(caches[0], key_width, kPrompt + 39, 1)));
  EXPECT_TRUE(reader->read_rows(key, key_width, kPrompt - 10, 50).bytes ==
              rows_of(caches[0], key_width, kPrompt - 10, 50));
  EXPECT_THAT(input_error([&] { reader->read(key); }), HasSubstr("checksum"));
}

TEST_F(ByRows, ARepackedTraceIsNotUnpackedToBeOpened) {
  using hdf5::check;
  using hdf5::Id;
  const Tensor whole = counting(kOutput, 100);
  sink->add({0, 0, kOutput}, whole.view());
  finish(1);
  const std::string original = read_file(path);
  for (const std::string filters : {"", "z", "sz", "szf", "fsz"}) {
    SCOPED_TRACE(filters);
    write_file(path, original);
    haddr_t last_chunk = 0;
    {
      const Id file(H5Fopen(path.c_str(), H5F_ACC_RDWR, H5P_DEFAULT)),
          properties(H5Pcreate(H5P_DATASET_CREATE));
      const std::vector<hsize_t> extent{100, static_cast<hsize_t>(width)}, chunk{7, extent[1]}, last{98, 0};
      check(H5Ldelete(file, "layers.0.output/values", H5P_DEFAULT));
      check(H5Pset_chunk(properties, 2, chunk.data()));
      for (const char filter : filters)
        check(filter == 'z'   ? H5Pset_deflate(properties, 1)
              : filter == 's' ? H5Pset_shuffle(properties)
                              : H5Pset_fletcher32(properties));
      const Id dataset(H5Dcreate2(file, "layers.0.output/values", H5T_IEEE_F64LE, hdf5::space(extent),
                                  H5P_DEFAULT, properties, H5P_DEFAULT));
      check(H5Dwrite(dataset, H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, whole.bytes.data()));
      unsigned skipped = 0;
      hsize_t size = 0;
      check(H5Dget_chunk_info_by_coord(dataset, last.data(), &skipped, &last_chunk, &size));
    }
    expect_parts_of(whole, *open_hdf5_trace(path)->reader(), {0, 0, kOutput});
    if (filters.empty()) continue;
    std::string damaged = read_file(path);
    damaged[last_chunk + 40] ^= 1;
    write_file(path, damaged);
    const auto trace = open_hdf5_trace(path);
    EXPECT_TRUE(trace->reader()->read_rows({0, 0, kOutput}, width, 0, 98).bytes ==
                rows_of(whole, width, 0, 98));
    EXPECT_THAT(input_error([&] { trace->read({0, 0, kOutput}); }), HasSubstr("is wrong at row 98"));
  }
}

}  // namespace
}  // namespace firstdiff::test
