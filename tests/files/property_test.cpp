// What must hold for any input, tried on seeded random ones.

#include <cstring>
#include <nlohmann/json.hpp>
#include <random>

#include "core/formats/safetensors.h"
#include "core/formats/stored_array.h"
#include "core/json.h"
#include "fuzz/targets.h"
#include "harness/compare/diff.h"
#include "harness/report/json.h"
#include "reference/linalg/parallel.h"
#include "reference/schema.h"
#include "tests/files/rig.h"
#include "tests/support/on_model.h"
#include "tests/support/oracle.h"
#include "tests/support/rows.h"

namespace firstdiff::test {
namespace {

class Property : public testing::Test {
 protected:
  int below(size_t limit) { return static_cast<int>(random() % limit); }
  DType any_type() { return static_cast<DType>(below(4)); }

  Shape any_shape() {
    Shape shape(below(5));
    for (int64_t& size : shape) size = below(6);
    return shape;
  }

  // Any bits, NaNs among them.
  Tensor any_tensor(DType dtype, const Shape& shape) {
    Tensor tensor{dtype, shape, std::vector<std::byte>(byte_size(dtype, element_count(shape)))};
    for (std::byte& byte : tensor.bytes) byte = static_cast<std::byte>(random());
    return tensor;
  }

  static bool same(const Tensor& a, const Tensor& b) {
    return a.dtype == b.dtype && a.shape == b.shape && a.bytes == b.bytes;
  }

  std::mt19937 random{11};
  const TempDir dir;
  const fs::path file = dir.path() / "file";
};

TEST_F(Property, SafetensorsRoundTrip) {
  for (int trial = 0; trial < 50; ++trial) {
    std::map<std::string, Tensor> tensors;
    std::map<std::string, TensorView> views;
    for (int i = below(6); i > 0; --i)
      tensors["é\"\\,]#" + std::to_string(i)] = any_tensor(any_type(), any_shape());
    for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
    write_safetensors(file, views);
    const std::vector<StoredArray> arrays = list_safetensors(file);
    ASSERT_EQ(arrays.size(), tensors.size());
    for (const StoredArray& array : arrays)
      EXPECT_TRUE(same(read_array(file, array), tensors.at(array.name)));
  }
}

TEST_F(Property, NpyRoundTripInEitherByteOrderAndLayout) {
  for (int trial = 0; trial < 200; ++trial) {
    const Tensor tensor = any_tensor(std::array{DType::f16, DType::f32, DType::f64}[below(3)], any_shape());
    const bool big = below(2) == 0, fortran = below(2) == 0;
    const int64_t size = byte_size(tensor.dtype, 1), count = element_count(tensor.shape);
    std::string values(tensor.bytes.size(), 0), shape;
    for (int64_t from = 0; from < count; ++from) {
      int64_t to = 0, rest = from;
      for (size_t axis = tensor.shape.size(); axis-- > 0; rest /= tensor.shape[axis])
        to = to * tensor.shape[axis] + rest % tensor.shape[axis];
      for (int64_t i = 0; i < size; ++i)
        values[(fortran ? to : from) * size + (big ? size - 1 - i : i)] =
            static_cast<char>(tensor.bytes[from * size + i]);
    }
    for (const int64_t extent : tensor.shape) shape += std::to_string(extent) + ",";
    std::string header = std::string("{'descr': '") + (big ? ">f" : "<f") + std::to_string(size);
    header.append("', 'fortran_order': ")
        .append(fortran ? "True" : "False")
        .append(", 'shape': (")
        .append(shape)
        .append(")}\n");
    write_file(file, ("\x93NUMPY" + bytes_of(uint16_t{1}, static_cast<uint16_t>(header.size())))
                         .append(header)
                         .append(values));
    EXPECT_TRUE(same(read_array(file, list_npy(file)), tensor)) << header;
  }
}

// Caches grow, shrink, and change anywhere and in type. They come back in any order, and as their changes.
TEST_F(Property, TraceRoundTrip) {
  const Model model = open_model("tiny:llama");
  const Schema table = reference::schema_of(model);
  const auto sink = create_hdf5_trace(file, table);
  TraceHeader header{"é", "", "cpu", Precision::of(DType::f16)};
  std::vector<std::pair<TensorKey, Tensor>> written;
  std::map<std::pair<TensorId, int>, Tensor> last;
  for (; header.steps < 150; ++header.steps) {
    header.events.push_back({header.steps, Op::eval(0, {below(9)})});
    for (const TensorId id : {TensorId{0, Stage::k_cache}, {1, Stage::v_cache}, {1, Stage::mlp_act}}) {
      const TensorKey key{header.steps, below(2), id};
      const Tensor& before = last[{id, key.seq}];
      Shape shape = table.at(id).row;
      shape.insert(shape.begin(), below(40) + (table.at(id).is_state() ? 0 : 1));
      Tensor tensor = any_tensor(below(10) == 0 ? any_type() : before.dtype, shape);
      const size_t row = tensor.view().row_bytes();
      for (size_t at = 0; at + row <= std::min(before.bytes.size(), tensor.bytes.size()); at += row) {
        if (below(5) > 0) std::memcpy(&tensor.bytes[at], &before.bytes[at], row);
      }
      sink->add(key, tensor.view());
      written.emplace_back(key, last[{id, key.seq}] = tensor);
    }
  }
  sink->finish(header);
  EXPECT_FALSE(read_dataset(file, "layers.1.mlp_act/values").empty());  // HDF5 itself accepts the checksums

  const auto trace = open_hdf5_trace(file);
  ASSERT_EQ(trace->shapes().size(), written.size());
  last.clear();
  const auto reader = trace->reader();
  for (const auto& [key, tensor] : written) {
    std::vector<std::byte>& bytes = last[{key.id, key.seq}].bytes;
    bytes.resize(tensor.bytes.size());
    for (const StoredRows& rows : reader->read_changes(key))
      std::ranges::copy(rows.values.bytes, bytes.begin() + rows.first * rows.values.row_bytes());
    ASSERT_TRUE(bytes == tensor.bytes) << key.event;
  }
  std::ranges::shuffle(written, random);
  for (const auto& [key, tensor] : written) ASSERT_TRUE(same(trace->read(key), tensor)) << key.event;
  expect_parts_and_changes_to_fit_the_whole(*trace);
}

TEST_F(Property, ScenarioRoundTrip) {
  const Model model = open_model("tiny:llama");
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Scenario scenario = select_scenarios("random", model, {seed}).at(0);
    write_file(file, to_json_text(scenario));
    EXPECT_TRUE(read_scenario(file, model.vocab).steps == scenario.steps) << seed;
  }
}

TEST_F(Property, PrecisionRoundTrip) {
  const auto type = [&] { return std::array{"bfloat16", "F16", "torch.float32", "f64"}[below(4)]; };
  for (int trial = 0; trial < 30; ++trial) {
    nlohmann::json declared{{"activations", type()}};
    for (int i = 0; i < 6; ++i) {
      nlohmann::json* level = below(2) == 0 ? &declared : &declared[below(2) == 0 ? "prefill" : "decode"];
      if (below(2) == 0) level = &(*level)["stages"][std::string(name_of(static_cast<Stage>(below(20))))];
      (*level)[std::array{"activations", "accumulate", "weights", "matmul_input"}[below(4)]] = type();
    }
    const Precision once = Precision::parse(declared, ""),
                    twice = Precision::parse(parse_json(once.json_text(), ""), "");
    for (const Phase phase : {Phase::prefill, Phase::decode, Phase::unknown})
      EXPECT_TRUE(once.in(phase) == twice.in(phase)) << declared;
  }
}

TEST_F(Property, TheReportIsTheSameForAnyNumberOfThreads) {
  const Model model = open_model("tiny:qwen3_5");
  const std::pair<const char*, Capture> cases[]{
      {"", {}}, {"", parse_capture({}, "output,logits", 0)}, {"bad-cache-offset:4", {}}};
  for (const auto& [fault, capture] : cases) {
    Launcher launcher = launcher_of("cuda-sim", capture, fault);
    record_to_file(launcher, model, select_scenarios("basic", model, {random()}).at(0), file, {});
    std::set<std::string> reports;
    for (const int threads : {1, 2, 5}) {
      Report report = start_report("m", Builtin(model), {});
      const auto trace = open_hdf5_trace(file);
      report.engine = engine_facts(trace->header());
      reference::with_threads([&] { report.scenarios = {check_trace(model, *trace)}; }, threads);
      EXPECT_EQ(report.verdict(), *fault == 0 ? Verdict::pass : Verdict::diverged);
      std::string text = to_json_text(report);
      for (const Measured& tensor : report.scenarios[0].tensors) text += bytes_of(tensor.score);
      reports.insert(text);
    }
    EXPECT_EQ(reports.size(), 1) << fault;
  }
}

TEST_F(Property, ADiffIsTheSameForAnyNumberOfThreads) {
  const Model model = open_model("tiny:qwen3_5");
  const Scenario scenario = select_scenarios("basic", model, {random()}).at(0);
  const fs::path other = dir.path() / "other";
  Launcher clean = launcher_of("cuda-sim"), faulty = launcher_of("cuda-sim", {}, "bad-cache-offset:4");
  record_to_file(clean, model, scenario, file, {});
  record_to_file(faulty, model, scenario, other, {});
  std::set<std::string> reports;
  for (const int threads : {1, 2, 5}) {
    Report report;
    const auto diff = [&] {
      const auto [a, b] = open_both(file, other, {});
      report = diff_traces(*a, *b, {.details = true});
      report.engine = engine_facts(b->header());
    };
    reference::with_threads(diff, threads);
    EXPECT_EQ(report.scenarios.at(0).first.value().tensor, (TensorId{4, Stage::k_cache}));
    reports.insert(to_json_text(report));
  }
  EXPECT_EQ(reports.size(), 1);
}

// Any exception other than InputError fails the test.
TEST_F(Property, TheFuzzersSeedsAreReadAndTheirMutantsReadOrRefused) {
  for (const fuzz::Target& target : fuzz::targets()) {
    for (const std::string& seed : target.seeds()) {
      EXPECT_EQ(input_error([&] { target.read(seed, dir.path()); }), "no error") << target.name;
      for (int trial = 0; trial < 10; ++trial) {
        std::string mutant = seed;
        mutant[1 + below(seed.size() - 1)] = seed[below(seed.size())];
        input_error([&] { target.read(mutant, dir.path()); });
      }
    }
  }
}

}  // namespace
}  // namespace firstdiff::test
