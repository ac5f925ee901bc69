// The tuned kernels before the judge. The same object is linked with the emulated kernels, with sanitized
// builds of them, and with nvcc's.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/temp_dir.h"
#include "fixtures/faults/mutant.h"
#include "fixtures/models/plan.h"
#include "harness/jobs/run.h"
#include "harness/scenario/builtin.h"
#include "harness/scenario/script.h"
#include "optimized/switches.h"
#include "tests/engine/changed_preset.h"
#include "tests/harness/memory_trace.h"
#include "tests/kernels/probe.h"
#include "tests/support/on_model.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using models::Extreme;
using models::Recipe;
using Names = std::vector<std::string>;

struct Mixing {
  std::string name;
  std::string preset;
  char letter;
  int real_size;
  Names prefill_kernels;
  std::string decode_kernel, packed_kernel;
  std::vector<Extreme> extremes;
};

void PrintTo(const Mixing& mixing, std::ostream* out) { *out << mixing.name; }  // NOLINT: gtest names it

const std::vector<Mixing> kMixings{
    {"gated_attention", "tiny:qwen3_5", 'A', 256, {"attend_tiles"}, "attend_step", "rope_and_cache"},
    {"attention", "tiny:qwen3", 'A', 128, {"attend_tiles"}, "attend_step", "rope_and_cache"},
    {"delta",
     "tiny:qwen3_5",
     'D',
     128,
     {"prepare_delta_chunks", "carry_state"},
     "delta_step",
     "conv",
     {Extreme::strong_decay, Extreme::weak_decay, Extreme::small_qk}},
    {"rwkv6",
     "tiny:rwkv6qwen2",
     'R',
     128,
     {"prepare_rwkv6_chunks", "carry_state"},
     "rwkv6_step",
     "blend",
     {Extreme::strong_decay, Extreme::weak_decay, Extreme::outliers}},
    {"mamba2",
     "tiny:granitemoehybrid",
     'M',
     128,
     {"prepare_mamba2_chunks", "carry_state"},
     "mamba2_step",
     "conv",
     {Extreme::strong_decay, Extreme::weak_decay, Extreme::outliers}},
    {"rwkv7",
     "tiny:rwkv7",
     '7',
     64,
     {"prepare_rwkv7_chunks", "carry_state"},
     "rwkv7_step",
     "blend",
     {Extreme::strong_decay, Extreme::weak_decay, Extreme::outliers}},
};

Recipe with_heads(Recipe recipe, int group, int sources, int head_size, int scan_size) {
  recipe.dtype = DType::bf16;
  recipe.heads = recipe.value_heads = group * sources;
  recipe.kv_heads = recipe.key_heads = sources;
  recipe.head_size = head_size;
  recipe.scan_size = scan_size;
  if (recipe.family == models::Family::rwkv6qwen2 || recipe.family == models::Family::rwkv7) {
    recipe.head_size = scan_size;
    recipe.hidden = recipe.heads * scan_size;
  } else if (recipe.family == models::Family::granite) {
    // Its heads have 64 values, or 128 as in Falcon-H1.
    recipe.head_size = (scan_size == 256 ? 128 : 64) / recipe.expand;
    recipe.hidden = recipe.heads * recipe.head_size;
  }
  return recipe;
}

// A preset's first two layers, with the head sizes of the released models.
Recipe with_real_heads(const std::string& preset) {
  if (preset == "tiny:rwkv7") return models::recipe_of("tiny:rwkv7:head-64");
  Recipe recipe =
      with_heads(models::recipe_of(preset), 2, 2, preset.starts_with("tiny:qwen3_5") ? 256 : 128, 128);
  recipe.layers.resize(recipe.layers[0] == recipe.layers[1] ? 1 : 2);
  return recipe;
}

class Subject {
 public:
  Subject(const std::filesystem::path& path, DType precision, const std::string& fault = "",
          const std::string& kv_cache = "")
      : launcher({.engine = "linked",
                  .precision = precision,
                  .options = gpu::options_from_environment(),
                  .make = [fault, kv_cache](EngineConfig config) {
                    config.fault = fault;
                    if (!kv_cache.empty()) config.options["kv_cache"] = kv_cache;
                    return faults::create_mutant(config);
                  }}) {
    if (!path.empty()) model = load_model(path);
  }

  Subject(const Recipe& recipe, DType precision, const std::string& fault = "")
      : Subject(std::filesystem::path(), precision, fault) {
    models::write_model(recipe, 0, folder_.path() / "model");
    model = load_model(folder_.path() / "model");
  }

  // `changes` are keys of the preset's config.
  Subject(const std::string& preset, const std::string& changes, DType precision, const std::string& kv_cache)
      : Subject(std::filesystem::path(), precision, "", kv_cache) {
    write_changed_preset(preset, changes, folder_.path());
    model = load_model(folder_.path());
  }

  MemoryTrace trace(const Scenario& scenario, bool taps = true) {
    MemoryTrace result;
    const TraceHeader header = record(launcher, model, scenario, result, taps).header;
    if (header.failure) throw std::runtime_error(header.failure->message);
    return result;
  }

  // "step tensor cause: message", or the verdict
  std::string judge(const Trace& trace) const {
    return describe(check_trace(model, trace, {.impact = false}));
  }

  static std::string describe(const ScenarioResult& result) {
    if (!result.first) return std::string(name_of(result.verdict));
    const Finding& first = *result.first;
    return std::to_string(first.step) + " " + (first.tensor ? name_of(*first.tensor) : "") + " " +
           std::string(name_of(first.cause)) + ": " + first.message;
  }

  Launcher launcher;
  Model model;

 private:
  TempDir folder_;
};

// Each step is a batch of sequences and their numbers of tokens.
Scenario batches(const std::vector<std::vector<std::pair<int, int>>>& steps) {
  Script script(Recipe{}.vocab, 0);
  for (const auto& pieces : steps) script.batch(pieces);
  return script.scenario;
}

// A ragged batch with a tile and a bit, decode with one share and with two, and a cached prefix.
const Scenario kShort = batches({{{0, 2}, {1, 65}}, {{0, 1}, {1, 1}}, {{1, 3}}});
const Scenario kEdges = batches({{{0, 63}, {1, 64}}, {{0, 1}, {1, 1}}, {{1, 65}}});
const Scenario kBoundaries = batches({{{0, 63}, {1, 64}, {2, 2}},
                                      {{0, 1}, {1, 1}},
                                      {{0, 65}, {2, 127}},
                                      {{3, 129}},
                                      {{0, 1}, {2, 1}, {3, 1}}});
// More than one tile in a share, and more parts than are merged at once.
const Scenario kLongContext = batches({{{0, 1100}}, {{0, 1}}, {{0, 1000}}, {{0, 1}}});
// Equal keys, whose rounding errors add up where those of unlike keys would cancel.
const Scenario kRepeated = Script(0, 0).add(Op::eval(0, Tokens(129, 7))).add(Op::eval(0, {7})).scenario;

struct Case {
  int size;
  DType precision;
  const Scenario* scenario;
  Extreme extreme = Extreme::none;
  int group = 2;  // the heads that share keys
  int sources = 1;
  bool reversed = false;  // from the start
};

std::vector<Case> cases(const Mixing& mixing) {
  const bool sanitized = !sanitizer().empty();
  std::vector<Case> all{{mixing.real_size, DType::bf16, &kShort}};
  if (!sanitized) {
    all.push_back(
        {64, DType::f16, &kBoundaries, mixing.extremes.empty() ? Extreme::none : mixing.extremes[0]});
    all.push_back({64, DType::f32, &kShort});
    if (mixing.letter == '7') all.push_back({64, DType::bf16, &kRepeated, Extreme::weak_decay});
  }
  if (!full()) return all;
  if (sanitizer() == "_tsan") {
    all.push_back(
        {.size = mixing.real_size, .precision = DType::bf16, .scenario = &kEdges, .reversed = true});
    for (const int size : {64, 128, 256}) all.push_back({size, DType::f16, &kShort});
    return all;
  }
  for (const int size : {64, 128, 256}) {
    all.push_back({size, DType::bf16, &kBoundaries});
    all.push_back({size, DType::f16, sanitized ? &kShort : &kBoundaries});
    if (!sanitized) all.push_back({size, DType::f32, &kShort});
  }
  if (sanitized) return all;
  for (const DType precision : {DType::bf16, DType::f16, DType::f32}) {
    for (const Extreme extreme : mixing.extremes) {
      // With outliers, the exact result of RWKV-7's scan is beyond f16.
      if (mixing.letter == '7' && extreme == Extreme::outliers && precision == DType::f16) continue;
      all.push_back({64, precision, &kBoundaries, extreme});
    }
    for (const Extreme extreme : {Extreme::none, Extreme::strong_decay, Extreme::weak_decay}) {
      if (!mixing.extremes.empty()) all.push_back({64, precision, &kRepeated, extreme});
    }
  }
  for (const int group : {1, 3, 16}) {
    if (mixing.letter == 'A' || mixing.letter == 'M' || group < 16)
      all.push_back({64, DType::bf16, &kShort, Extreme::none, group, 2});
  }
  all.push_back(
      {64, DType::f16, &kLongContext, mixing.extremes.empty() ? Extreme::none : Extreme::weak_decay});
  return all;
}

// The tensors of `part` that have other bits in `whole`.
Names changed(const Trace& whole, const Trace& part) {
  Names names;
  for (const auto& [key, shape] : part.shapes()) {
    if (whole.read(key).bytes != part.read(key).bytes) names.push_back(name_of(key.id));
  }
  return names;
}

void try_scenario_three_ways(Subject& subject, const Scenario& scenario, Probe& probe) {
  const MemoryTrace forward = subject.trace(scenario);
  EXPECT_EQ(subject.judge(forward), "pass");
  if (sanitizer() == "_tsan") return;  // it is slow, and sees a race in either order
  probe.reverse_threads();
  EXPECT_THAT(changed(forward, subject.trace(scenario)), testing::IsEmpty());
  if (!sanitizer().empty()) return;
  const MemoryTrace untapped = subject.trace(scenario, false);
  EXPECT_FALSE(untapped.shapes().empty());
  EXPECT_THAT(changed(forward, untapped), testing::IsEmpty());
}

void try_case(const Mixing& mixing, const Case& c) {
  Recipe recipe = with_heads(models::recipe_of(mixing.preset), c.group, c.sources, c.size, c.size);
  recipe.layers = std::string(1, mixing.letter);
  if (mixing.letter == '7' && (full() || c.scenario == &kShort)) recipe.layers += '7';  // it mixes the values
  recipe.extreme = c.extreme;
  Subject subject(recipe, c.precision);

  Probe probe;
  if (c.reversed) probe.reverse_threads();
  try_scenario_three_ways(subject, *c.scenario, probe);
  // Tensor cores would round f32 inputs, so with those only the recurrent step is tuned.
  const bool narrow = c.precision != DType::f32;
  const bool in_chunks = narrow && (mixing.letter != '7' || c.size == 64);
  for (const std::string& kernel : mixing.prefill_kernels) probe.expect_ran(kernel, in_chunks);
  probe.expect_ran(mixing.decode_kernel, narrow || mixing.letter != 'A');
  probe.expect_ran(mixing.packed_kernel + "<8>");
}

class Tuned : public testing::TestWithParam<Mixing> {};

TEST_P(Tuned, PassesTheJudgeWithTheSameBitsInAnyOrderAndWithoutTaps) {
  if (sanitizer() == "_tsan" && !full() && GetParam().letter == '7')
    GTEST_SKIP() << "only in the full run, as this sanitizer is slow";
  for (const Case& c : cases(GetParam())) {
    SCOPED_TRACE(testing::Message() << "size " << c.size << ", " << info(c.precision).name << ", "
                                    << c.scenario->steps.size() << " steps, extreme "
                                    << static_cast<int>(c.extreme) << ", group " << c.group);
    try_case(GetParam(), c);
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Tuned, testing::ValuesIn(kMixings),
                         [](const auto& each) { return each.param.name + sanitizer(); });

// A setting that the tuned kernels must follow, or leave to the general ones.
struct TunedSetting {
  std::string name, preset;
  std::string changes;  // the members of a JSON object, as a format in which {0} is the head size
  Names ran, not_run;
  std::string kv_cache;
};

void PrintTo(const TunedSetting& each, std::ostream* out) { *out << each.name; }  // NOLINT: gtest names it

// Windows of less than a tile and of more, whose rings end inside a tile.
const std::vector<TunedSetting> kTunedSettings{
    {"sinks_in_a_long_window",
     "tiny:gpt_oss",
     R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"], "sliding_window": 70, "head_dim": {0},
         "num_attention_heads": 2, "num_key_value_heads": 1)",
     {"attend_tiles", "attend_step", "copy_ring<8>"}},
    {"softcap_in_a_short_window",
     "tiny:gemma2",
     R"("num_hidden_layers": 1, "sliding_window": 5, "head_dim": {0}, "query_pre_attn_scalar": {0},
         "num_attention_heads": 2, "num_key_value_heads": 1)",
     {"attend_tiles", "attend_step", "norm_and_add<8>"}},
    {.name = "q8_0_cache_in_a_long_window",
     .preset = "tiny:gemma2",
     .changes =
         R"("num_hidden_layers": 1, "sliding_window": 70, "head_dim": {0}, "query_pre_attn_scalar": {0},
         "num_attention_heads": 2, "num_key_value_heads": 2)",
     .ran = {"attend_tiles", "attend_step", "copy_ring<8>"},
     .kv_cache = "q8_0"},
    {.name = "fp8_cache",
     .preset = "tiny:qwen3",
     .changes =
         R"("num_hidden_layers": 1, "head_dim": {0}, "num_attention_heads": 2, "num_key_value_heads": 2)",
     .ran = {"attend_tiles", "attend_step"},
     .kv_cache = "fp8_e4m3"},
    {"doubled_beta",
     "tiny:olmo_hybrid",
     R"("num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": {0},
         "linear_value_head_dim": 128, "linear_num_key_heads": 1, "linear_num_value_heads": 1)",
     {"prepare_delta_chunks", "delta_step"}},
    {"limited_steps_in_a_group_of_nine",
     "tiny:mamba2",
     R"("num_hidden_layers": 1, "hidden_size": 32, "expand": 18, "intermediate_size": 576, "num_heads": 9,
         "head_dim": 64, "n_groups": 1, "state_size": {0}, "time_step_limit": [0.15, 0.3])",
     {"prepare_mamba2_chunks", "mamba2_step"}},
    {"decay_by_channel_and_a_latent_cache",
     "tiny:kimi_linear",
     R"("num_hidden_layers": 2, "first_k_dense_replace": 2, "kv_lora_rank": {0}, "linear_attn_config":
         {{"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": {0}, "short_conv_kernel_size": 4}})",
     {"delta_step"},
     {"prepare_delta_chunks", "attend_tiles", "attend_step"}},
};

class TunedSettings : public testing::TestWithParam<TunedSetting> {};

TEST_P(TunedSettings, PassTheJudgeWithTheSameBitsInAnyOrderAndWithoutTaps) {
  if (sanitizer() == "_tsan" && !full() && GetParam().name != kTunedSettings.front().name)
    GTEST_SKIP() << "only in the full run, as this sanitizer is slow";
  // Decode before a ring has gone round and after, and a piece that starts in its middle.
  const Scenario round = batches({{{0, 2}, {1, 83}}, {{0, 1}, {1, 1}}, {{1, 66}}, {{1, 1}}});
  std::vector<Case> all{{64, DType::f16, sanitizer().empty() ? &round : &kShort}};
  for (const int size : {128, 256}) {
    if (full()) all.push_back({size, DType::bf16, &round});
  }
  if (full() && sanitizer().empty()) all.push_back({64, DType::bf16, &kBoundaries});
  for (const Case& c : all) {
    SCOPED_TRACE(testing::Message() << "size " << c.size << ", " << info(c.precision).name);
    Subject subject(GetParam().preset, fmt::format(fmt::runtime("{{" + GetParam().changes + "}}"), c.size),
                    c.precision, GetParam().kv_cache);
    Probe probe;
    try_scenario_three_ways(subject, *c.scenario, probe);
    for (const std::string& kernel : GetParam().ran) probe.expect_ran(kernel);
    for (const std::string& kernel : GetParam().not_run) probe.expect_ran(kernel, false);
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, TunedSettings, testing::ValuesIn(kTunedSettings),
                         [](const auto& each) { return each.param.name + sanitizer(); });

// The parameter only names the test.
class TunedProducts : public testing::TestWithParam<std::string> {};

TEST_P(TunedProducts, PassTheJudgeInEachKindOfWeight) {
  const auto try_subject = [](Subject&& subject) {
    Script script(subject.model.vocab, 0);
    Probe probe;
    // A short piece, a longer one, and decode alone and in a batch.
    try_scenario_three_ways(
        subject, script.eval(0, 3).eval(1, 9).decode(0, 1).batch({{0, 1}, {1, 1}}).scenario, probe);
    const char* of_mlp = subject.model.layers[0].find<Experts>() ? "tiled_products" : "swiglu";
    for (const char* kernel : {"matvec", "few_rows", "gather", "rms_norm", of_mlp, "finish_products"}) {
      probe.expect_ran(kernel + std::string("<8>"));
    }
    probe.expect_ran("argmax<8>", subject.model.vocab % 8 == 0);
  };
  Recipe recipe{.family = models::Family::qwen3, .layers = "A", .hidden = 160, .feed_forward = 1056};
  try_subject(Subject(recipe, DType::f32));
  recipe.gguf = DType::q4_0;
  recipe.family = models::Family::qwen3_5;
  try_subject(Subject(recipe, DType::f16));
  if (!full() && sanitizer() != "_asan") return;  // which checks the alignment of the planes

  using enum DType;
  recipe = {.family = models::Family::qwen3_5_moe,
            .layers = "A",
            .hidden = 256,
            .feed_forward = 512,
            .experts = 3,
            .expert_width = 256};
  for (const DType type : {q3_k, q2_k, q4_k, q5_k, q6_k, q8_0, iq4_nl, iq4_xs, mxfp4}) {
    SCOPED_TRACE(info(type).name);
    recipe.gguf = type;
    try_subject(Subject(recipe, bf16));
    if (!full()) return;
  }
  for (const std::string name : {"fp8", "fp8-channel", "fp8-block"}) {
    SCOPED_TRACE(name);
    try_subject(Subject(models::recipe_of("tiny:qwen3:" + name), f16));
  }
  // A bundle has no fixtures folder, and brings the first of these as extra data.
  const char* extra = std::getenv("FIRSTDIFF_EXTRA_DATA");
  int tried = 0;
  for (const std::string name : {"qwen3_5_q4_k_m", "qwen3_5_q4_0", "qwen3_5_q8_0"}) {
    const std::filesystem::path file = "oracles/" + name + "/model.gguf";
    const std::filesystem::path root = extra && exists(extra / file) ? extra : fixtures_dir();
    if (!exists(root / file)) continue;
    SCOPED_TRACE(name);
    try_subject(Subject(root / file, DType::bf16));
    ++tried;
  }
  EXPECT_GT(tried, 0);
}

// Each expert has more picks than a tile, and the widths end inside a step and a panel. The batch is a full
// one.
TEST_P(TunedProducts, OfExpertsPassTheJudge) {
  const bool sanitized = !sanitizer().empty();
  const Scenario many =
      batches({{{0, 100}, {1, 3}}, {{0, 1}, {1, 1}, {2, 1}, {3, 1}, {4, 1}, {5, 1}, {6, 1}, {7, 1}}});
  const Scenario few = batches({{{0, 17}}, {{0, 1}, {1, 1}}});
  const auto try_subject = [&](Subject&& subject, const Scenario& scenario, bool tuned = true) {
    Probe probe;
    try_scenario_three_ways(subject, scenario, probe);
    probe.expect_ran("sort_picks");
    probe.expect_ran("tiled_products<8>", tuned);
    probe.expect_ran("tiled_products<1>", !tuned);
  };
  Recipe recipe{.family = models::Family::qwen3_5_moe,
                .dtype = DType::bf16,
                .layers = "A",
                .hidden = 136,
                .feed_forward = 40,
                .experts = 3,
                .expert_width = 72};
  try_subject(Subject(recipe, DType::bf16), sanitizer() == "_tsan" ? few : many);
  if (sanitized && !full()) return;
  try_subject(Subject(recipe, DType::f16), few);
  try_subject(Subject(recipe, DType::f32), full() ? many : few, false);
  recipe.gguf = DType::q4_0;
  recipe.hidden = recipe.feed_forward = recipe.expert_width = 96;
  try_subject(Subject(recipe, DType::f16), full() ? many : few);
  if (!full()) return;
  try_subject(Subject("tiny:nemotron_h:latent", "{}", DType::bf16, ""), many);
  try_subject(Subject("tiny:gpt_oss", "{}", DType::f16, ""), many);
}

// Rows of odd lengths, and RWKV's blends with the token before.
TEST_P(TunedProducts, OfBatchesPassTheJudge) {
  const Scenario scenario = batches({{{1, 3}}, {{0, 1}, {1, 1}, {2, 1}}, {{2, 1}, {0, 1}}});
  Recipe rwkv7 = models::recipe_of("tiny:rwkv7");
  rwkv7.layers = "7";
  const Recipe odd{.layers = "A", .hidden = 36, .feed_forward = 1031, .heads = 2, .head_size = 18};
  for (const auto& [recipe, kernel] : {std::pair(rwkv7, "few_rows<8>"), {odd, "few_rows<1>"}}) {
    Subject subject(recipe, DType::bf16);
    Probe probe;
    try_scenario_three_ways(subject, scenario, probe);
    probe.expect_ran(kernel);
    if (sanitizer() == "_tsan" && !full()) return;
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, TunedProducts, testing::Values("decode" + sanitizer()),
                         [](const auto& each) { return each.param; });

// The parameter is a preset.
class RealHeads : public testing::TestWithParam<std::string> {};

// Tensor cores are for bf16 and f16. So the faults that change a tuned kernel's parameters, or stand in for
// one, are planted in f16, where they are large enough to show.
TEST_P(RealHeads, FaultsOfTheMixersShow) {
  Names names{"mask-top-left",        "frozen-state-slot",  "tiled-rwkv-heads",
              "padded-keys-attended", "tiled-mamba-groups", "value-residual-dropped"};
  if (full()) {
    names.insert(names.end(),
                 {"tiled-kv-heads", "transposed-state", "gate-from-second-half", "bad-cache-offset",
                  "initial-state-ignored", "chunk-carry-dropped", "tail-chunk-gate", "padding-decays-state",
                  "factored-decay", "shared-cache-slot", "frozen-kv-length", "floored-time-step",
                  "mamba-skip-dropped", "dropped-conv-bias"});
  }
  const faults::Faults& all = faults::catalogue();
  for (const std::string& name : names) {
    const auto fault =
        std::find_if(all.begin(), all.end(), [&](const auto& each) { return each.name == name; });
    ASSERT_NE(fault, all.end()) << name;
    if (models::recipe_of(fault->needs.preset).family != models::recipe_of(GetParam()).family) continue;
    Subject subject(with_real_heads(fault->needs.preset), DType::f16, name);
    const faults::Expected& wanted = fault->expected;
    EXPECT_THAT(subject.judge(subject.trace(select_scenarios(fault->scenario, subject.model, {}).at(0))),
                testing::StartsWith(std::to_string(wanted.step) + " " +
                                    name_of(TensorId{*wanted.layer, *wanted.stage}) + " " + wanted.cause))
        << name;
  }
}

TEST_P(RealHeads, ScenariosPass) {
  Subject subject(with_real_heads(GetParam()), DType::bf16);
  for (const Scenario& scenario : select_scenarios(full() ? "all" : "prompt-2", subject.model, {})) {
    if (has_padding(scenario)) continue;  // The engine packs its batches.
    EXPECT_EQ(Subject::describe(try_scenario(subject.launcher, subject.model, scenario).scenarios.at(0)),
              "pass")
        << scenario.name;
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, RealHeads,
                         testing::ValuesIn(sanitizer().empty()
                                               ? Names{"tiny:qwen3_5", "tiny:rwkv6qwen2", "tiny:qwen3",
                                                       "tiny:llama", "tiny:granitemoehybrid", "tiny:rwkv7"}
                                               : Names{}),
                         [](const auto& each) { return each.param.substr(each.param.find(':') + 1); });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(RealHeads);

}  // namespace
}  // namespace firstdiff::test
