// Every way of writing the same tensors must give the same values, and each kind of bad dump its message.
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/formats/stored_array.h"
#include "harness/compare/diff.h"
#include "harness/trace/hdf5_trace.h"
#include "harness/trace/ranks.h"
#include "tests/dump/rig.h"

namespace firstdiff::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;
using Cases = std::vector<std::pair<std::string, std::string>>;  // an input, and a part of its message

Tensor zeros(const Shape& shape) {
  return Tensor::from_values(DType::f32, shape, std::vector<double>(element_count(shape)));
}

std::string header(const std::string& type, const std::string& shape) {
  return "{'descr': " + type + ", 'fortran_order': False, 'shape': " + shape + "}";
}

std::string patched(std::string bytes, size_t at, const std::string& with) {
  return bytes.replace(at, with.size(), with);
}

Tensor as_f32(const Tensor& tensor) {
  return Tensor::from_values(DType::f32, tensor.shape, tensor.view().values());
}

Tensor with_rows(const Tensor& tensor, int before, int after) {
  std::vector<double> values = tensor.view().values();
  values.insert(values.begin(), before * tensor.view().row_elements(), NAN);
  values.insert(values.end(), after * tensor.view().row_elements(), NAN);
  Shape shape = tensor.shape;
  shape[0] += before + after;
  return Tensor::from_values(tensor.dtype, shape, values);
}

TEST(Npz, ReadsWhatNumPyWrites) {
  std::vector<double> expected(24);
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = i / 4.0 - 1;
  for (const char* name : {"stored.npz", "deflated.npz"}) {
    const fs::path path = fixtures_dir().parent_path() / "tests" / "dump" / "numpy" / name;
    const std::vector<StoredArray> arrays = list_npz(path);
    EXPECT_EQ(arrays.size(), 12);
    for (const StoredArray& array : arrays) {
      const Tensor tensor = read_array(path, array);
      EXPECT_EQ(byte_size(tensor.dtype, 1), array.name[1] - '0') << array.name;
      EXPECT_EQ(tensor.shape, (Shape{2, 3, 4})) << array.name;
      EXPECT_EQ(tensor.view().values(), expected) << array.name;
    }
  }
}

TEST_F(Dump, EveryFormGivesTheSameValuesAndVerdict) {
  const std::string source = "kv_wrong_offset";
  write_file(folder / "manifest.json", read_file(fixture(source) / "manifest.json"));
  for (int step = 0; step < 3; ++step) {
    Members members;
    for (const auto& [name, tensor] : tensors_of(step, source))
      members.emplace_back(name + ".npy", npy(as_f32(tensor)));
    write_file(folder / (std::to_string(step) + ".npz"), zip(members, step > 0, step == 2));
  }
  fs::create_directory(folder / "3");
  fs::create_directory(folder / "4");
  int count = 0;
  for (const auto& [name, tensor] : tensors_of(3, source)) {
    write_file(folder / "3" / (name + ".npy"), npy(as_f32(tensor), 1 + count++ % 3));
  }
  for (const auto& [name, tensor] : tensors_of(4, source))
    write_file(folder / "4" / (name + ".bin"), bytes_of(as_f32(tensor)));

  expect_values_of(source);
  const Finding first = check().first.value();
  EXPECT_EQ(first.step, 2);
  EXPECT_EQ(name_of(first.tensor.value()), "layers.3.k_cache");
  EXPECT_EQ(first.cause, Cause::cache_offset);
}

TEST_F(Dump, TakesABatchAxisAndASpareConvInputInEitherOrder) {
  rewrite([](std::string& name, Tensor& tensor) {
    if (name.ends_with("conv_state")) tensor = with_rows(tensor, 1, 0);
    if (name == "layers.1.conv_state") tensor = reorder(tensor, {1, 0});
    tensor.shape.insert(tensor.shape.begin(), 1);
  });
  expect_values_of("clean_fp32");
}

TEST_F(Dump, IgnoresCacheRowsPastTheSequence) {
  rewrite([](std::string& name, Tensor& tensor) {
    if (name.ends_with("_cache")) tensor = with_rows(tensor, 0, 40 - tensor.shape[0]);
  });
  EXPECT_EQ(check().verdict, Verdict::pass);
}

TEST_F(Dump, MappingGivesNamesAndAxes) {
  rewrite([](std::string& name, Tensor& tensor) {
    if (name.ends_with("k_cache") || name.ends_with("q_rope")) tensor = reorder(tensor, {1, 0, 2});
    if (name.ends_with("k_cache")) tensor.shape.insert(tensor.shape.begin(), 1);
    if (name.ends_with("recurrent_state")) tensor = reorder(tensor, {0, 2, 1});
    if (name.ends_with("v_cache")) {
      tensor = reorder(tensor, {1, 2, 0});
      tensor.shape = {64, tensor.shape[2]};
    }
    if (name.ends_with("conv_state")) {
      tensor = reorder(with_rows(tensor, 1, 0), {1, 0});
      tensor.shape = {1024};
    }
    if (name.ends_with(".output")) name = "l_out-" + name.substr(7, 1);
    if (name == "logits") name = "result";
    if (name == "final_norm") name = "l_out-5";
  });
  set_mapping(R"({
    "names": {"l_out-{layer}": "output", "l_out-5": "final_norm", "result": "logits"},
    "axes": {"k_cache": ["batch", "head", "position", "size"], "v_cache": ["head", "size", "position"],
             "q_rope": ["head", "token", "size"], "recurrent_state": ["head", "value", "key"],
             "conv_state": ["channel", "tap"], "shift_state": ["channel", "tap"]}})");
  expect_values_of("clean_fp32");
}

TEST_F(Dump, AnyOfNumPysLayoutsIsReadInParts) {
  for (int step = 0; step < kSteps; ++step) {
    Members members;
    for (const auto& [name, tensor] : tensors_of(step)) {
      std::vector<int> reversed(tensor.shape.size());
      std::iota(reversed.rbegin(), reversed.rend(), 0);
      const bool fortran = members.size() % 2 == 0, big = members.size() % 3 == 0;
      std::string values = bytes_of(fortran ? reorder(tensor, reversed) : tensor), shape;
      for (auto at = values.begin(); big && at != values.end(); at += 4) std::reverse(at, at + 4);
      for (const int64_t size : tensor.shape) shape += std::to_string(size) + ",";
      members.emplace_back(name + ".npy", npy(std::string("{'descr': '") + (big ? ">" : "<") +
                                                  "f4', 'fortran_order': " + (fortran ? "True" : "False") +
                                                  ", 'shape': (" + shape + ")}",
                                              values));
    }
    write_file(folder / (std::to_string(step) + ".npz"), zip(members, step % 2 == 1));
  }
  expect_values_of("clean_fp32");
}

TEST_F(Dump, RanksAndJoinedTensorsAreReadInParts) {
  const auto half = [](const Tensor& tensor, int64_t width, int rank) {
    const Columns own{rank * width / 2, width / 2};
    return take_columns(tensor.view(), width, {&own, 1});
  };
  const std::vector<fs::path> paths{temp.path() / "rank0", temp.path() / "rank1"};
  for (const int rank : {0, 1}) {
    fs::copy(folder, paths[rank]);
    write_file(paths[rank] / "mapping.json",
               R"({"ranks": {"mlp_out": "sum"}, "joined": {"gate_up.{layer}": ["mlp_gate", "mlp_up"]}})");
    for (int step = 0; step < kSteps; ++step) {
      Tensors all = tensors_of(step);
      Tensor both = half(all["layers.3.mlp_gate"], 256, rank),
             state = half(all["layers.0.recurrent_state"], 4096, rank);
      std::ranges::copy(half(all["layers.3.mlp_up"], 256, rank).bytes, std::back_inserter(both.bytes));
      both.shape.insert(both.shape.begin(), 2);
      both = reorder(both, {1, 0, 2});
      state.shape = {2, 32, 32};
      write_step(
          paths[rank] / (std::to_string(step) + ".safetensors"),
          {{"layers.3.k_cache", with_rows(half(all["layers.3.k_cache"], 64, rank), 0, 5 * rank)},
           {"layers.0.recurrent_state", state},
           {"gate_up.3", both},
           {"layers.3.mlp_out", rank == 0 ? all["layers.3.mlp_out"] : zeros(all["layers.3.mlp_out"].shape)},
           {"logits", all["logits"]}});
    }
  }
  const auto trace = Ranks(paths, {&table}, {}).view();
  EXPECT_EQ(trace->shapes().size(), 6 * kSteps);
  for (int step = 0; step < kSteps; ++step) {
    for (const auto& [name, tensor] : tensors_of(step)) {
      const TensorKey key{step, 0, stage_named(name, table).id};
      EXPECT_TRUE(!trace->has(key) || trace->read(key).view().values() == tensor.view().values()) << name;
    }
  }
  expect_parts_and_changes_to_fit_the_whole(*trace);
}

TEST_F(Dump, MappingIgnoresNamesWhateverTheyHold) {
  const std::string integers = npy("{'descr': '<i4', 'fortran_order': False, 'shape': (1,)}", "abcd");
  const std::string logits = npy(tensors_of(0).at("logits"));
  write_file(folder / "0.npz",
             zip({{"ids.npy", integers}, {"blk.12.tmp.a.npy", logits}, {"logits.npy", logits}}, true));
  fs::create_directory(folder / "1");
  write_file(folder / "1" / "notes.txt", "");
  write_file(folder / "1" / "ids.bin", "x");
  set_mapping(R"({"ignore": ["ids", "blk.{layer}.tmp*", "*.txt"]})");
  EXPECT_EQ(open()->shapes().size(), 1);
  set_mapping(R"({"ignore": ["ids", "blk.{layer}.tmp", "*.txt"]})");
  EXPECT_THAT(refusal(), HasSubstr("unknown tensor name 'blk.12.tmp.a'"));
}

TEST_F(Dump, ManifestDeclaresConventions) {
  const std::string rest = read_file(folder / "manifest.json").substr(1);
  write_file(folder / "manifest.json", R"({"conventions": ["l2-norm-floor"],)" + rest);
  EXPECT_THAT(open()->header().conventions, testing::ElementsAre("l2-norm-floor"));
  write_file(folder / "manifest.json", R"({"conventions": ["l2-norm-flor"],)" + rest);
  EXPECT_THAT([&] { check(); }, testing::ThrowsMessage<InputError>(AllOf(
                                    HasSubstr("manifest.json"), HasSubstr("did you mean 'l2-norm-floor'?"))));
  write_file(folder / "manifest.json", R"({"unfinished": "no",)" + rest);
  EXPECT_THAT(refusal(), HasSubstr("must be true or false"));
}

TEST_F(Dump, DiffRefusesAMisspeltNameWhenTheOtherTraceHasTheModelsSchema) {
  const fs::path baseline = temp.path() / "baseline.h5";
  TraceHeader header = open()->header();
  header.schema = table;
  create_hdf5_trace(baseline, table)->finish(header);
  rewrite([](std::string& name, Tensor&) {
    if (name == "layers.1.output") name = "layers.1.outpt";
  });
  const auto known = open_trace(baseline), dump = open_trace(folder);
  const auto is_named = testing::ThrowsMessage<InputError>(HasSubstr("'layers.1.outpt'; did you mean"));
  EXPECT_THAT([&] { diff_traces(*known, *dump, {}); }, is_named);
  EXPECT_THAT([&] { diff_traces(*dump, *known, {}); }, is_named);
  EXPECT_EQ(diff_traces(*dump, *dump, {}).verdict(), Verdict::pass);
}

TEST_F(Dump, MissingStepIsPartial) {
  rewrite([](std::string&, Tensor&) {});
  fs::remove(folder / "3.safetensors");
  const ScenarioResult result = check();
  EXPECT_EQ(result.verdict, Verdict::inconclusive);
  EXPECT_THAT(result.reason, HasSubstr("partial"));
}

TEST_F(Dump, LeavesOtherFilesAlone) {
  fs::create_directory_symlink(fixture("model"), folder / "model");
  for (const char* name : {"._0.npz", "engine.log", "report.json", "mapping.json~"})
    write_file(folder / name, "x");
  EXPECT_EQ(refusal(), "accepted");
}

TEST_F(Dump, KeepsNoFileOpenOrMapped) {
  rewrite([](std::string&, Tensor&) {});
  fs::remove(folder / "0.safetensors");
  fs::create_directory(folder / "0");
  for (const auto& [name, tensor] : tensors_of(0)) write_file(folder / "0" / (name + ".npy"), npy(tensor));
  const auto descriptors = [] { return std::distance(fs::directory_iterator("/proc/self/fd"), {}); };
  const auto before = descriptors();
  const auto trace = open();
  for (const auto& [key, shape] : trace->shapes()) trace->read(key);
  EXPECT_EQ(descriptors(), before);
  EXPECT_THAT(read_file("/proc/self/maps"), testing::Not(HasSubstr(folder)));
}

TEST_F(Dump, RefusesBadNpy) {
  const std::string good = npy(zeros({512}));
  fs::create_directory(folder / "2");
  for (const auto& [content, message] :
       Cases{{"", "truncated"},
             {"a text file, not an array", "not a .npy file"},
             {good.substr(0, 30), "truncated: 30 bytes cannot hold the .npy header"},
             {good.substr(0, good.size() - 1),
              "truncated: it has 2047 bytes of values, but f32 [512] needs 2048"},
             {good + good, "but f32 [512] needs 2048"},
             {patched(good, 6, "\4"), "version 4 is not known"},
             {npy(std::string(70'000, ' '), "", 2), "over the limit of 65535"},
             {npy(header("'|O'", "(1,)"), "pickle"), "type object (pickled)"},
             {npy(header("'<i4'", "(1,)"), "abcd"), "type '<i4'"},
             {npy(header("'<V2'", "(1,)"), "ab"), "convert it to float32"},
             {npy(header("[('a', '<f4')]", "(1,)"), "abcd"), "type 'record'"},
             {npy(header("'<f4'", "(-1,)"), ""), "cannot read the .npy header"},
             {npy(header("'<f4'", "(99999999999999999999,)"), ""), "cannot read the .npy header"},
             {npy(header("'<f4'", "(4294967296, 4294967296)"), ""), "too many elements"},
             {npy(header("'<f4'", "(1,1,1,1,1,1,1,1,1)"), "abcd"), "rank is over the limit of 8"},
             {npy("{'descr': '<f4', 'shape': (1,)}", "abcd"), "cannot read the .npy header"}}) {
    write_file(folder / "2" / "logits.npy", content);
    EXPECT_THAT(refusal(), AllOf(StartsWith("2/logits.npy: "), HasSubstr(message)));
  }
}

TEST_F(Dump, RefusesBadNpz) {
  const std::string array = npy(zeros({512}));
  const std::string stored = zip({{"logits.npy", array}}, false),
                    deflated = zip({{"logits.npy", array}}, true);
  const size_t entry = deflated.find("PK\1\2"), end = deflated.find("PK\5\6");
  for (const auto& [content, message] :
       Cases{{array, "not a zip file"},
             {stored.substr(0, 1000), "truncated: the zip directory is missing"},
             {patched(stored, 1000, "x"), "tensor 'logits': damaged: the checksum is wrong"},
             {patched(deflated, 40, "\xff"), "member 'logits.npy': damaged"},
             {patched(deflated, entry + 8, "\1"), "encrypted"},
             {patched(deflated, entry + 10, "\14"), "compression method 12"},
             {patched(deflated, entry + 27, "\x7f"), "bytes cannot unpack to"},
             {patched(deflated, entry + 45, "\x7f"), "truncated or damaged"},
             {patched(deflated, end + 10, std::string(1, 0)), "does not hold 0 members"},
             {zip({{"logits.npy", array}, {"logits.npy", array}}, true), "logits is there twice"},
             {zip({{"archive/data.pkl", "some other content"}}, false), "not a .npy file"}}) {
    write_file(folder / "2.npz", content);
    EXPECT_THAT(refusal(), AllOf(StartsWith("2.npz: "), HasSubstr(message)));
  }
}

TEST_F(Dump, NoChangedByteOfAnNpzChangesAValue) {
  const Tensor gates = tensors_of(2).at("layers.0.a_proj");
  for (const bool wide : {false, true}) {
    const std::string good = zip({{"layers.0.a_proj.npy", npy(gates)}}, !wide, wide);
    for (size_t at = 0; at < good.size(); ++at) {
      write_file(folder / "2.npz", patched(good, at, std::string(1, ~good[at])));
      if (refusal() != "accepted") continue;
      EXPECT_EQ(open()->read({2, 0, {0, Stage::a_proj}}).bytes, gates.bytes) << at;
    }
  }
}

TEST_F(Dump, RefusesFilesThatWouldNotBeRead) {
  for (const auto& [name, message] :
       Cases{{"0.npz", "0.npz: step 0 is also in '0'"},
             {"9.npz", "9.npz: the manifest lists only 5 steps"},
             {"5/logits.bin", "5: the manifest lists only 5 steps"},
             {"01.safetensors", "01.safetensors: this would not be read"},
             {"1.npy", "1.npy: this would not be read"},
             {"1.NPZ", "1.NPZ: this would not be read"},
             {"1.npz.gz", "1.npz.gz: this would not be read"},
             {"step1/logits.npy", "step1: this would not be read"},
             {"mappings.json", "did you mean 'mapping.json'?"},
             {"1/logits.dat", "1/logits.dat: a step's folder holds only"},
             {"1/logits.bin", "1/logits.bin: 3 bytes are not a whole number"}}) {
    fs::create_directories(folder / "0");
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, "abc");
    EXPECT_THAT(refusal(), HasSubstr(message));
    fs::remove_all(folder / *fs::path(name).begin());
  }
}

TEST_F(Dump, RefusesAFileThatShrankAfterItWasListed) {
  write_step(folder / "2.safetensors", {{"logits", zeros({512})}});
  const auto trace = open();
  fs::resize_file(folder / "2.safetensors", 100);
  EXPECT_THROW(trace->read({2, 0, {kNoLayer, Stage::logits}}), InputError);
}

TEST_F(Dump, RefusesBadMappings) {
  for (const auto& [text, message] :
       Cases{{"[]", "expected an object"},
             {R"({"names": {"x": "embed", "x": "logits"}})", "key 'x' is there twice"},
             {R"({"name": {}})", "unknown key 'name'; did you mean 'names'?"},
             {R"({"names": []})", "\"names\" must be an object"},
             {R"({"names": {"x": 1}})", "'x' must map to a string"},
             {R"({"names": {"x{layer}": "mlp_ouy"}})", "unknown stage 'mlp_ouy'; did you mean 'mlp_out'?"},
             {R"({"names": {"x{layer}": "layers.{layer}.attn"}})", "did you mean 'attn'?"},
             {R"({"names": {"x{i}": "attn"}})", "the only placeholder is {layer}"},
             {R"({"names": {"x": "attn"}})", "'x' needs {layer} once"},
             {R"({"names": {"x{layer}.{layer}": "attn"}})", "needs {layer} once"},
             {R"({"names": {"x{layer}": "logits"}})", "must map to a stage of a layer"},
             {R"({"axes": {"kcache": []}})", "did you mean 'k_cache'?"},
             {R"({"axes": {"k_cache": ["heads", "position", "size"]}})", "did you mean 'head'?"},
             {R"({"axes": {"k_cache": ["head", "position"]}})", "needs each of [position, head, size] once"},
             {R"({"axes": {"k_cache": ["head", "head", "size"]}})",
              "needs each of [position, head, size] once"},
             {R"({"axes": {"k_cache": [1, 0, 2]}})", "once, by name"},
             {R"({"ignore": "x"})", "\"ignore\" must be a list"},
             {R"({"ignore": [1]})", "list of strings"}}) {
    set_mapping(text);
    EXPECT_THAT(refusal(), AllOf(StartsWith("mapping.json: "), HasSubstr(message)));
  }
}

TEST_F(Dump, RefusesUnknownNames) {
  set_mapping(R"({"names": {"blk.{layer}.ffn_out": "mlp_out", "a{layer}": "input", "a1{layer}": "output",
                            "result": "logits"}})");
  for (const auto& [name, message] :
       Cases{{"layers.1.mlp_ot", "did you mean 'layers.1.mlp_out'?"},
             {"blk.2.fn_out", "did you mean 'blk.2.ffn_out'?"},
             {"scratch", "list it under \"names\" or \"ignore\" in mapping.json"},
             {"blk.5.ffn_out", "maps to layers.5.mlp_out, which this model does not"},
             {"layers.0.attn", "this model has no tensor layers.0.attn"},
             {"a12", "fits two of the names"},
             {"result", "logits is there twice"}}) {
    write_step(folder / "2.safetensors", {{name, zeros({128})}, {"logits", zeros({512})}});
    EXPECT_THAT(refusal(), AllOf(StartsWith("2.safetensors: "), HasSubstr(message)));
  }
}

TEST_F(Dump, SaysWhatToMapRatherThanGuessAnOrder) {
  const auto refusal_of = [&](const std::string& name, const Shape& shape) {
    write_step(folder / "1.safetensors", {{name, zeros(shape)}});
    return refusal();
  };
  EXPECT_THAT(refusal_of("layers.3.k_cache", {1, 2, 22, 32}),
              HasSubstr(R"("k_cache": ["head", "position", "size"])"));
  EXPECT_THAT(refusal_of("layers.3.v_cache", {64, 22}),
              HasSubstr(R"("v_cache": ["head", "size", "position"])"));
  EXPECT_THAT(refusal_of("layers.3.q_rope", {1, 4, 5, 32}),
              HasSubstr(R"("q_rope": ["head", "token", "size"])"));
  EXPECT_THAT(refusal_of("layers.0.conv", {256, 5}), HasSubstr(R"("conv": ["channel", "token"])"));
  EXPECT_THAT(refusal_of("layers.0.conv_state", {256, 3}), HasSubstr(R"("conv_state": ["channel", "tap"])"));
  EXPECT_THAT(refusal_of("layers.0.conv_state", {1024}),
              HasSubstr("may be [tap, channel] or [channel, tap]; give"));
  EXPECT_THAT(refusal_of("layers.0.conv_state", {5, 256}), HasSubstr("[3, 256] is expected"));
  EXPECT_THAT(refusal_of("layers.3.k_cache", {2, 40, 2, 32}), HasSubstr("has shape [2, 40, 2, 32]"));
  EXPECT_THAT(refusal_of("embed", {2, 5, 128}), HasSubstr("[5, 128] is expected"));
  set_mapping(R"({"axes": {"k_cache": ["head", "position", "size"]}})");
  EXPECT_THAT(refusal_of("layers.3.k_cache", {22, 2, 32}),
              HasSubstr("[2, 22, 32] is expected from \"axes\""));
}

}  // namespace
}  // namespace firstdiff::test
