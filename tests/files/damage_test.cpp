// Traces that are damaged, or that reach outside their file.
#include <random>

#include "harness/compare/diff.h"
#include "harness/trace/guard.h"
#include "harness/trace/hdf5.h"
#include "tests/files/rig.h"
#include "tests/support/on_model.h"
#include "tests/support/oracle.h"

namespace firstdiff::test {
namespace {

using hdf5::check;
using hdf5::Id;

// All that a trace says.
std::string content_of(const std::unique_ptr<Trace>& trace) {
  const TraceHeader& header = trace->header();
  std::string all =
      header.engine + header.fingerprint + header.precision.json_text() + std::to_string(header.steps);
  for (const Event& event : header.events)
    all += testing::PrintToString(event.op.pieces.empty() ? Tokens() : event.op.pieces[0].tokens);
  for (const auto& [key, shape] : trace->shapes()) {
    const Tensor tensor = trace->read(key);
    all += name_of(key.id) + to_string(shape);
    all.append(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
  }
  return all;
}

std::string content_of(const fs::path& path) { return content_of(open_hdf5_trace(path)); }

class Damage : public testing::Test {
 protected:
  static constexpr const char* kValues = "logits/values";

  void SetUp() override {
    Launcher launcher = launcher_of("reference", parse_capture("3", "output,k_cache,logits", 1));
    record_to_file(launcher, model, {"s", {Op::eval(0, {1, 2, 3}), Op::eval(0, {4})}}, path, {});
    good = read_file(path);
    content = content_of(path);
  }

  std::string error() const {
    return input_error([&] { content_of(path); });
  }

  // Replaces the logits by a dataset with these properties, which is given their values if `fill`.
  void remake(const std::function<void(hid_t)>& set_properties, bool fill = false) const {
    write_file(path, good);
    const std::vector<double> values = read_dataset(path, kValues);
    const Id file(H5Fopen(path.c_str(), H5F_ACC_RDWR, H5P_DEFAULT)),
        properties(H5Pcreate(H5P_DATASET_CREATE));
    check(H5Ldelete(file, kValues, H5P_DEFAULT));
    set_properties(properties);
    const Id dataset(
        H5Dcreate2(file, kValues, H5T_IEEE_F64BE, hdf5::space(extent), H5P_DEFAULT, properties, H5P_DEFAULT));
    if (fill) check(H5Dwrite(dataset, H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()));
  }

  const Model model = open_model("tiny:llama");
  const std::vector<hsize_t> extent{2, static_cast<hsize_t>(model.vocab)};
  const TempDir dir;
  const fs::path path = dir.path() / "t.h5";
  std::string good, content;
};

// Some bytes of a file are slack, or labels that only other tools read.
TEST_F(Damage, NoChangedByteChangesWhatATraceSays) {
  int tried = 0, refused = 0;
  for (size_t at = 0; at < good.size(); at += full() ? 3 : 59, ++tried) {
    std::string damaged = good;
    damaged[at] ^= static_cast<char>(1 << tried % 8);
    write_file(path, damaged);
    try {
      EXPECT_TRUE(content_of(path) == content) << at;
    } catch (const InputError& refusal) {
      EXPECT_THAT(refusal.what(), testing::StartsWith(path));
      ++refused;
    }
  }
  EXPECT_GT(refused, tried / 2);
}

TEST_F(Damage, EveryTruncationIsRefused) {
  for (size_t size = good.size() - 1; size > 0; size -= 1 + size / 8) {
    fs::resize_file(path, size);
    EXPECT_THAT(error(), HasSubstr("t.h5: not a whole firstdiff trace")) << size;
  }
}

// HDF5 keeps strings in a heap that has no checksum, and loops for ever on an object of size 0 there.
TEST_F(Damage, ADamagedHeapOrHeaderIsRefused) {
  write_file(path, std::string(good).replace(good.find("GCOL") + 16, 16, 16, 0));
  EXPECT_THAT(error(), HasSubstr("not a whole firstdiff trace"));
  write_file(path, std::string(good).replace(good.find("[1,2,3]"), 7, "[1,2,4]"));
  EXPECT_THAT(error(), HasSubstr("do not match their checksum"));
  check(H5Adelete(Id(H5Fopen(path.c_str(), H5F_ACC_RDWR, H5P_DEFAULT)), "checksum"));
  EXPECT_EQ(open_hdf5_trace(path)->header().events.at(0).op, Op::eval(0, {1, 2, 4}));
}

// It has no checksums, so its values may change, but this process must live.
TEST_F(Damage, TheStoredTraceIsReadOrRefusedWhateverItsMetadataHolds) {
  const std::string stored = read_file(fixtures_dir() / "formats/trace-1.h5");
  std::mt19937 random(7);
  int refused = 0;
  for (int trial = 0; trial < (full() ? 1000 : 40); ++trial) {
    std::string damaged = stored;
    for (int i = 0; i < 40; ++i) damaged[random() % damaged.size()] = static_cast<char>(random());
    write_file(path, damaged);
    refused += error() != "no error";
  }
  EXPECT_GT(refused, 20);
}

TEST_F(Damage, NothingOutsideTheFileIsRead) {
  const std::string other = dir.path() / "other.h5";
  write_file(other, good);
  for (const char* name : {"logits", "logits/index", kValues}) {
    write_file(path, good);
    {
      const Id file(H5Fopen(path.c_str(), H5F_ACC_RDWR, H5P_DEFAULT));
      check(H5Ldelete(file, name, H5P_DEFAULT));
      check(H5Lcreate_external(other.c_str(), name, file, name, H5P_DEFAULT, H5P_DEFAULT));
    }
    EXPECT_THAT(error(), HasSubstr(name + std::string(" is a link")));
  }
  remake([&](hid_t properties) { check(H5Pset_external(properties, other.c_str(), 0, H5F_UNLIMITED)); });
  EXPECT_THAT(error(), HasSubstr("is stored in another file"));
  remake([&](hid_t properties) {
    check(H5Pset_virtual(properties, hdf5::space(extent), other.c_str(), kValues, hdf5::space(extent)));
  });
  EXPECT_THAT(error(), HasSubstr("is stored in another file"));
  remake([&](hid_t properties) {
    check(H5Pset_chunk(properties, 2, extent.data()));
    check(H5Pset_filter(properties, 32001, H5Z_FLAG_OPTIONAL, 0, nullptr));
  });
  EXPECT_THAT(error(), HasSubstr("needs filter 32001"));
}

TEST_F(Damage, ValuesMayBeRepackedButMustBeThere) {
  const auto gzip = [&](hid_t properties) {
    check(H5Pset_chunk(properties, 2, extent.data()));
    check(H5Pset_shuffle(properties));
    check(H5Pset_deflate(properties, 1));
  };
  remake(gzip, true);
  EXPECT_TRUE(content_of(path) == content);
  remake(gzip);
  EXPECT_THAT(error(), HasSubstr("which the file does not hold"));
}

// HDF5 1.10 cannot list so many chunks quickly, so there it fetches each.
TEST_F(Damage, ALongDatasetIsVerifiedAndReadFromTheFileThatWasOpened) {
  std::vector<double> values = read_dataset(path, kValues);
  const std::string second_row(reinterpret_cast<const char*>(&values[model.vocab]), 64);
  {
    const Id file(H5Fopen(path.c_str(), H5F_ACC_RDWR, H5P_DEFAULT)),
        properties(H5Pcreate(H5P_DATASET_CREATE));
    const std::vector<hsize_t> chunk{1, extent[1]}, longer{2000, extent[1]};
    values.resize(longer[0] * longer[1]);
    check(H5Ldelete(file, kValues, H5P_DEFAULT));
    check(H5Pset_chunk(properties, 2, chunk.data()));
    check(H5Pset_fletcher32(properties));
    const Id dataset(
        H5Dcreate2(file, kValues, H5T_IEEE_F64LE, hdf5::space(longer), H5P_DEFAULT, properties, H5P_DEFAULT));
    check(H5Dwrite(dataset, H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()));
  }
  const auto opened = open_hdf5_trace(path);
  std::string damaged = read_file(path);
  for (size_t at = 0; (at = damaged.find(second_row, at)) != std::string::npos;) damaged[at] ^= 1;
  write_file(path, damaged);  // It is a new file under the old name.
  EXPECT_THAT(error(), HasSubstr("the checksum of logits/values is wrong at row 1"));
  EXPECT_TRUE(content_of(opened) == content);
}

// As h5jam makes it. Every address in the file then counts from the end of that block.
TEST_F(Damage, AUserBlockMayComeFirst) {
  write_file(path, std::string(512, 'u') + good);
  EXPECT_TRUE(content_of(path) == content);
}

TEST_F(Damage, ATraceRepackedByHdf5DiffsEqualToItsOriginal) {
  const fs::path original = dir.path() / "original.h5";
  write_file(original, good);
  remake([](hid_t) {}, true);
  const auto [a, b] = open_both(original, path, {});
  const ScenarioResult result = diff_traces(*a, *b, {}).scenarios.at(0);
  EXPECT_EQ(result.compared, std::ssize(a->shapes()));
  EXPECT_EQ(result.diverged, 0);
}

TEST_F(Damage, AnotherModelIsCaughtByItsFingerprint) {
  const Model original = Edit("qwen2").load(),
              tuned = Edit("qwen2").put("model.norm.weight", {72}, 1.5).load();
  Launcher launcher = launcher_of("reference");
  record_to_file(launcher, load_model(oracle("qwen2").model), {"s", {Op::eval(0, {1})}}, path, {});
  EXPECT_EQ(check_trace(original, *open_hdf5_trace(path)).verdict, Verdict::pass);
  EXPECT_THAT(
      input_error([&] { check_trace(tuned, *open_hdf5_trace(path)); }),
      AllOf(HasSubstr("another model"), HasSubstr(original.fingerprint), HasSubstr(tuned.fingerprint)));
}

std::optional<Mishap> run_guard(const std::string& does, const std::string& input, const Send& receive) {
  const TempDir dir;
  write_file(dir.path() / "input", input);
  return Guard({build_dir() / "tests/wayward_guard", does}, platform::InputFile(dir.path() / "input"))
      .listen(receive);
}

TEST(Guard, TellsAnEndFromAnErrorACrashALoopAndGreed) {
  const auto outcome = [](const std::string& does) -> std::string {
    const auto mishap = run_guard(does, "", [](std::string_view) {});
    return mishap ? mishap->thrown.value_or("died") : "ended";
  };
  EXPECT_EQ(outcome("nothing"), "ended");
  EXPECT_EQ(outcome("throw"), "why");
  for (const char* does : {"crash", "loop", "hoard"}) EXPECT_EQ(outcome(does), "died") << does;
  EXPECT_THAT(input_error([&] { outcome("not start"); }),
              HasSubstr("wayward_guard: this part of firstdiff exited with status 127"));
}

// Together the messages take more time than one may, and more room than a socket has.
TEST(Guard, PassesOnEveryMessageAndRestartsTheClockAtEach) {
  const std::vector<std::string> sent{"", std::string("a\0b", 3), std::string(1 << 20, 'x'), "c", "d", "e"};
  std::string lines;
  for (const std::string& message : sent) lines += message + "\n";
  std::vector<std::string> received;
  EXPECT_FALSE(
      run_guard("echo slowly", lines, [&](std::string_view message) { received.emplace_back(message); }));
  EXPECT_TRUE(received == sent);
}

}  // namespace
}  // namespace firstdiff::test
