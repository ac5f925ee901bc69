// firstdiff_dump.h as C++. The examples use it as C.
#include <sys/resource.h>

#include <csignal>

#include "core/abi/firstdiff_dump.h"
#include "tests/dump/rig.h"

namespace firstdiff::test {
namespace {

using testing::HasSubstr;

constexpr const char* kFields = R"({"engine": "mine", "precision": {"activations": "f32"}})";
constexpr int32_t kToken = 7;

class Writer : public Dump {
 protected:
  int start() { return fd_dump_open(&dump, folder.c_str(), kFields); }
  int add(const char* stage, int seq = 0) {
    return fd_dump_tensor(&dump, seq, -1, stage, FD_DUMP_F32, 1, 128, row);
  }

  void copy_fixture() {
    const auto source = open_trace(fixture("clean_fp32"), table);
    for (const Event& event : source->header().events) {
      const Tokens& tokens = event.op.pieces[0].tokens;
      fd_dump_eval(&dump, 0, tokens.data(), static_cast<int>(tokens.size()));
      for (const auto& [name, tensor] : tensors_of(event.step)) {
        const TensorId id = stage_named(name, table).id;
        fd_dump_tensor(&dump, 0, id.layer, name_of(id.stage).data(), FD_DUMP_F32, tensor.shape[0],
                       tensor.view().row_elements(), tensor.bytes.data());
      }
    }
  }

  std::string failure() { return fd_dump_close(&dump) == -1 ? fd_dump_error(&dump) : "succeeded"; }

  fd_dump dump;
  const float row[128] = {};
};

TEST_F(Writer, WritesADumpThatPassesOnlyOnceItIsClosed) {
  start();
  copy_fixture();
  EXPECT_THAT(check().reason, HasSubstr("partial"));
  ASSERT_EQ(fd_dump_close(&dump), 0) << fd_dump_error(&dump);
  expect_values_of("clean_fp32");
  EXPECT_EQ(check().verdict, Verdict::pass);
  EXPECT_EQ(open()->header().engine, "mine");
}

TEST_F(Writer, GivesEachTensorThePlaceThatItHadInThatStep) {
  start();
  fd_dump_eval(&dump, 0, &kToken, 1);
  const int line = __LINE__ + 1;
  fd_dump_tensor(&dump, 0, -1, "embed", FD_DUMP_F32, 1, 128, row);
  const std::string odd = std::string(300, 'd') + "/a\"b\\c\n\xff.c";
  for (const char* file : {"decode.c", "decode.c", static_cast<const char*>(nullptr), odd.c_str()}) {
    fd_dump_eval(&dump, 0, &kToken, 1);
    fd_dump_tensor_at(file, 7, &dump, 0, -1, "embed", FD_DUMP_F32, 1, 128, row);
  }
  ASSERT_EQ(fd_dump_close(&dump), 0) << fd_dump_error(&dump);
  const TapPlaces taps = open()->header().taps;
  const TensorId embed{kNoLayer, Stage::embed};
  EXPECT_THAT(taps.at(embed, 0), testing::EndsWith("writer_test.cpp:" + std::to_string(line)));
  EXPECT_EQ(taps.at(embed, 2), "decode.c:7");
  EXPECT_EQ(taps.at(embed, 3), "");
  EXPECT_THAT(taps.at(embed, 4), testing::EndsWith("d/a?b/c??.c:7"));
  EXPECT_EQ(taps.at({kNoLayer, Stage::logits}, 4), "");
  EXPECT_EQ(taps.changes().size(), 4U);
}

TEST_F(Writer, KeepsTheTensorsOfTheStepInWhichTheEngineDied) {
  const auto die = [&] {
    start();
    fd_dump_eval(&dump, 0, &kToken, 1);
    add("embed");
    std::raise(SIGKILL);
  };
  EXPECT_EXIT(die(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(name_of(check().first.value().tensor.value()), "embed");
}

TEST_F(Writer, ReportsAFailedWriteAndLeavesAPartialDump) {
  const auto fill = [&] {
    const rlimit limit{100'000, 100'000};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &limit);
    start();
    copy_fixture();
    std::fputs(failure().c_str(), stderr);
    std::_Exit(0);
  };
  EXPECT_EXIT(fill(), testing::ExitedWithCode(0), "0.safetensors: File too large");
  const ScenarioResult result = check();
  EXPECT_GT(result.compared, 0);
  EXPECT_THAT(result.reason, HasSubstr("partial"));
}

TEST_F(Writer, WritesBatchesOtherStepsAndNarrowTypes) {
  const std::vector<double> values(128, -1.5);
  const Tensor half = Tensor::from_values(DType::f16, {128}, values);
  const Tensor brain = Tensor::from_values(DType::bf16, {128}, values);
  start();
  fd_dump_step(&dump, R"({"op": "eval", "batch": [{"seq": 0, "tokens": [1]}, {"seq": 3, "tokens": [2]}]})");
  fd_dump_tensor(&dump, 0, 1, "output", FD_DUMP_F16, 1, 128, half.bytes.data());
  fd_dump_tensor(&dump, 3, 1, "output", FD_DUMP_BF16, 1, 128, brain.bytes.data());
  fd_dump_step(&dump, " {\"op\": \"reset\", \"seq\": 3}\n");
  ASSERT_EQ(fd_dump_close(&dump), 0) << fd_dump_error(&dump);
  const auto trace = open();
  EXPECT_EQ(trace->header().steps, 2);
  EXPECT_EQ(trace->header().events[1].op.kind, OpKind::reset);
  for (const int seq : {0, 3}) EXPECT_EQ(trace->read({0, seq, {1, Stage::output}}).view().values(), values);
}

TEST_F(Writer, RemovesAnEarlierRunButKeepsTheMapping) {
  rewrite([](std::string&, Tensor&) {});
  set_mapping(R"({"names": {"mine": "embed"}})");
  start();
  fd_dump_eval(&dump, 0, &kToken, 1);
  fd_dump_eval(&dump, 0, &kToken, 1);
  add("mine");
  ASSERT_EQ(fd_dump_close(&dump), 0) << fd_dump_error(&dump);
  EXPECT_EQ(open()->shapes(), (std::map<TensorKey, Shape>{{{1, 0, {kNoLayer, Stage::embed}}, {1, 128}}}));
}

TEST_F(Writer, RemovesNothingThatItMayNotHaveWritten) {
  write_file(folder / "0.safetensors", "kept");
  write_file(folder / "1.npz", "kept");
  start();
  EXPECT_THAT(failure(), HasSubstr("1.npz: this would be taken for a step"));
  fs::remove(folder / "1.npz");
  write_file(folder / "manifest.json", "{}");
  start();
  EXPECT_THAT(failure(), HasSubstr("not the manifest of a dump"));
  fs::remove(folder / "manifest.json");
  start();
  EXPECT_THAT(failure(), HasSubstr("0.safetensors: this would be taken for a step"));
  EXPECT_EQ(read_file(folder / "0.safetensors"), "kept");
}

TEST_F(Writer, KeepsTheFirstError) {
  const std::vector<std::pair<std::function<int()>, std::string>> mistakes{
      {[&] { return add("embed"); }, "written twice"},
      {[&] { return add("a\"b"); }, "cannot hold quotes"},
      {[&] { return add("logits", -1); }, "no such sequence"},
      {[&] { return fd_dump_eval(&dump, 0, &kToken, 0); }, "at least one token"},
      {[&] { return fd_dump_step(&dump, "reset"); }, "not a JSON object"},
      {[&] { return fd_dump_tensor(&dump, 0, 0, "input", FD_DUMP_F32, INT64_MAX, 2, row); },
       "impossible rows"},
      {[&] { return fd_dump_tensor(&dump, 0, 0, "input", FD_DUMP_F32, 1, 2, nullptr); }, "the data is NULL"}};
  for (const auto& [mistake, message] : mistakes) {
    start();
    fd_dump_eval(&dump, 0, &kToken, 1);
    EXPECT_EQ(add("embed"), 0);
    EXPECT_EQ(mistake(), -1);
    EXPECT_EQ(add("final_norm"), -1);
    EXPECT_THAT(failure(), HasSubstr(message));
    EXPECT_EQ(open()->shapes().size(), 1);
  }
  start();
  add("embed");
  EXPECT_THAT(failure(), HasSubstr("no step has been started"));
  fd_dump_open(&dump, folder.c_str(), "{}");
  EXPECT_THAT(failure(), HasSubstr("\"precision\" is missing"));
  fd_dump_open(&dump, (folder / "a" / "b").c_str(), kFields);
  EXPECT_THAT(failure(), HasSubstr("No such file or directory"));
  start();
  EXPECT_EQ(fd_dump_close(&dump), 0);
  EXPECT_EQ(add("embed"), -1);
  EXPECT_THAT(failure(), HasSubstr("not open"));
}

}  // namespace
}  // namespace firstdiff::test
