#include "fixtures/models/presets.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <regex>

#include "core/error.h"
#include "core/model/fingerprint.h"
#include "core/model/inventory.h"
#include "core/temp_dir.h"
#include "fixtures/models/plan.h"
#include "tests/support/support.h"

namespace firstdiff::models {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::DoubleNear;
using testing::Each;
using testing::Gt;
using testing::HasSubstr;
using testing::Lt;
using testing::Ne;
using testing::Not;
using testing::ThrowsMessage;

// The preset of each family, without the variants.
std::vector<std::string> family_presets() {
  std::vector<std::string> names;
  for (const Preset& preset : presets()) {
    if (preset.name.starts_with("tiny:") && std::ranges::count(preset.name, ':') == 1)
      names.push_back(preset.name);
  }
  return names;
}

// The mapping outlives the folder.
Model load(const std::string& preset, uint64_t seed = 0) {
  const TempDir dir;
  write_preset(preset, dir.path(), seed);
  return load_model(dir.path());
}

auto between(double low, double high) { return AllOf(Gt(low), Lt(high)); }

double rms(std::span<const double> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum / values.size());
}

// -ln(decay) of each head or channel when the input is zero.
std::vector<double> decay_rates(const Operation& mixer) {
  std::vector<double> rates;
  const auto stepped = [&](const auto& m) {
    // Kimi has a time step for each channel of a head, and Mamba-1 a rate for each number of a channel.
    const size_t count = std::max(m.a_log.size(), m.dt_bias.size());
    for (size_t n = 0; n < count; ++n) {
      const double step = std::log1p(std::exp(m.dt_bias[n * m.dt_bias.size() / count]));
      rates.push_back(std::exp(m.a_log[n * m.a_log.size() / count]) * step);
    }
  };
  if (const auto* net = std::get_if<GatedDeltaNet>(&mixer)) {
    stepped(*net);
  } else if (const auto* mamba = std::get_if<Mamba2>(&mixer)) {
    stepped(*mamba);
  } else if (const auto* mamba1 = std::get_if<Mamba1>(&mixer)) {
    stepped(*mamba1);
  } else if (const auto* rwkv7 = std::get_if<Rwkv7>(&mixer)) {
    for (const double bias : rwkv7->decay.up.bias) rates.push_back(std::exp(-0.5) / (1 + std::exp(-bias)));
  } else {
    for (const double bias : std::get<Rwkv6>(mixer).decay_up.bias) rates.push_back(std::exp(bias));
  }
  return rates;
}

void expect_not_neutral(const Norm& norm) {
  for (const double weight : norm.weight) EXPECT_GT(std::abs(norm.offset + weight - 1), 0.09);
}

void expect_grouped(const HeadMap& map) { EXPECT_TRUE(map.sources > 1 && map.heads >= 2 * map.sources); }

void expect_slow_decays(const Operation& mixer) {
  EXPECT_THAT(decay_rates(mixer),
              AllOf(Each(between(1 / 400., 1 / 15.)), Contains(Gt(1 / 30.)), Contains(Lt(1 / 200.))));
}

struct ExpectTelling {
  void operator()(const Mlp&) const {}
  void operator()(const Experts& m) const {
    EXPECT_THAT(m.rule.bias, Each(AllOf(Not(DoubleNear(0, 0.03)), DoubleNear(0, 0.15))));
  }
  void operator()(const ChannelMix&) const {}
  void operator()(const EmbeddingGate&) const {}
  void operator()(const Attention& m) const {
    EXPECT_GE(m.map.heads, 2 * m.map.sources);
    EXPECT_LT(m.window, 16);  // the scenarios are short
    if (m.q_norm) expect_not_neutral(*m.q_norm);
    EXPECT_THAT(m.k.bias, Each(Ne(0)));
    EXPECT_THAT(m.sinks, Each(Not(DoubleNear(0, 0.5))));
    // Even the slowest pair turns within a scenario. Beside sliding layers, the global ones turn more slowly.
    if (m.rotates()) {
      EXPECT_THAT(m.rope.theta, testing::AnyOf(100, 1000));
    }
  }
  void operator()(const LatentAttention& m) const {
    expect_not_neutral(m.kv_norm);
    EXPECT_THAT(m.value_size(), AllOf(Ne(m.own_size()), Ne(m.rotary_size())));
  }
  void operator()(const Mamba1& m) const {
    expect_slow_decays(m);
    for (const Norm& norm : m.norms) expect_not_neutral(norm);
    for (const Parameters* values : {&m.conv.kernel, &m.conv.bias, &m.skip})
      EXPECT_THAT(*values, Each(Not(DoubleNear(0, 0.09))));
  }
  void operator()(const GatedDeltaNet& m) const {
    if (!m.decays_by_channel()) expect_grouped(m.map);
    expect_slow_decays(m);
    expect_not_neutral(m.norm);
    EXPECT_THAT(m.conv.kernel, Each(Not(DoubleNear(0, 0.2))));
  }
  void operator()(const Rwkv6& m) const {
    expect_grouped(m.map);
    expect_slow_decays(m);
    EXPECT_THAT(m.mix_x, Each(between(0.1, 0.9)));
    for (const Rwkv6::Mix& mix : m.mix) EXPECT_THAT(mix.base, Each(between(0.1, 0.9)));
  }
  void operator()(const Mamba2& m) const {
    expect_grouped(m.map);
    expect_slow_decays(m);
    expect_not_neutral(m.norm);
    EXPECT_NE(m.state_size, m.head_size);
    for (const Parameters* values : {&m.conv.kernel, &m.conv.bias, &m.skip})
      EXPECT_THAT(*values, Each(Not(DoubleNear(0, 0.09))));
  }
  void operator()(const ShortConv& m) const { EXPECT_THAT(m.conv.kernel, Each(Not(DoubleNear(0, 0.2)))); }
  void operator()(const Rwkv7& m) const {
    expect_slow_decays(m);
    expect_not_neutral(m.norm);
    for (const Parameters& mix : m.mix) EXPECT_THAT(mix, Each(between(0.1, 0.9)));
  }
};

void expect_telling(const Model& model) {
  for (const Layer& layer : model.layers) {
    for (const Sublayer& sublayer : layer.sublayers) {
      for (const auto& norm : {sublayer.before, sublayer.after}) {
        if (norm) expect_not_neutral(*norm);
      }
      for (const Branch& branch : sublayer.branches) std::visit(ExpectTelling(), branch.operation);
    }
  }
  expect_not_neutral(model.final_norm);

  const std::vector<double> head = model.head.weight.values();
  const double logit_deviation = rms(head) * std::sqrt(model.hidden) * model.logit_scale;
  EXPECT_THAT(logit_deviation, between(2, 3));
  std::vector<double> narrowed = head;
  round_to(DType::bf16, narrowed);
  EXPECT_TRUE(narrowed != head);
}

TEST(Presets, TinyModelsMakeStateMatter) {
  ASSERT_GE(family_presets().size(), 50U);
  for (const std::string& preset : family_presets()) {
    SCOPED_TRACE(preset);
    const Model model = load(preset);
    EXPECT_EQ("tiny:" + model.family, preset);
    expect_telling(model);
  }
  const Model granite = load("tiny:granitemoehybrid");
  EXPECT_THAT(granite.layers[2].get<Attention>().scale * 4, Not(DoubleNear(1, 0.2)));
  for (const char* biased : {"tiny:llama", "tiny:qwen2"})
    EXPECT_EQ(load(biased).layers[0].get<Attention>().k.bias.size(), 64U);
}

TEST(Presets, HaveTheLayersThatTheirSummariesSay) {
  const std::pair<std::string, std::string> patterns[] = {
      {"qwen3_5", "DADDAD"},   {"rwkv6qwen2", "RRRR"},       {"qwen3", "AAAA"}, {"qwen2", "AAAA"},
      {"llama", "AAAA"},       {"granitemoehybrid", "MMAM"}, {"lfm2", "CCAC"},  {"rwkv7", "7777"},
      {"qwen3_5_moe", "DDAD"}, {"nemotron_h", "MFAEME"}};
  for (const auto& [family, expected] : patterns) {
    std::string pattern;
    for (const Layer& layer : load("tiny:" + family).layers)
      pattern += "ALDR1MC7FE"[layer.sublayers[0].branches[0].operation.index()];
    EXPECT_EQ(pattern, expected) << family;
  }
}

// These have recipes, so no preset shows that their operations tell the inventor enough.
TEST(Presets, AConfigAloneGivesTellingWeightsInEveryFamily) {
  for (const char* preset :
       {"tiny:qwen3_5_moe", "tiny:rwkv6qwen2", "tiny:granitemoehybrid", "tiny:lfm2", "tiny:llama"}) {
    SCOPED_TRACE(preset);
    const std::string config = config_json(recipe_of(preset));
    const TempDir dir;
    write_folder(config, invent_tensors(config, preset, 0), 0, dir.path());
    expect_telling(load_model(dir.path()));
  }
}

TEST(Presets, ExtremeDecays) {
  for (const std::string family : {"tiny:qwen3_5", "tiny:rwkv6qwen2", "tiny:granitemoehybrid"}) {
    EXPECT_THAT(decay_rates(load(family + ":strong-decay").layers[3].sublayers[0].branches[0].operation),
                AllOf(Contains(DoubleNear(-std::log(1e-12), 1)), Contains(Lt(0.1))));
    EXPECT_THAT(decay_rates(load(family + ":weak-decay").layers[3].sublayers[0].branches[0].operation),
                Each(DoubleNear(1e-4, 2e-5)));
  }
}

TEST(Presets, SmallQkShrinksOnlyTheFirstLayersQueriesAndKeys) {
  const Model model = load("tiny:qwen3_5:small-qk");
  const auto taps = [&](int layer) {
    return std::span(model.layers[layer].get<GatedDeltaNet>().conv.kernel);
  };
  EXPECT_THAT(rms(taps(0).first(64 * 4)), between(5e-4, 2e-3));
  EXPECT_GT(rms(taps(0).last(64 * 4)), 0.4);
  EXPECT_GT(rms(taps(2).first(64 * 4)), 0.4);
}

TEST(Presets, OutliersAreFewAndFitF16) {
  for (const std::string family : {"tiny:qwen3_5", "tiny:rwkv6qwen2", "tiny:llama"}) {
    std::vector<double> row = load(family + ":outliers").embedding.slice_rows(7, 1).values();
    std::ranges::sort(row, std::greater(), [](double value) { return std::abs(value); });
    EXPECT_THAT(std::abs(row[2]) / rms(std::span(row).subspan(3)), between(300, 600));
    EXPECT_LT(std::abs(row[0]), 200);
  }
}

TEST(Presets, TheOverflowingModelHasWeightsThatFitF16) {
  const TempDir dir;
  write_preset("tiny:llama:f16-overflow", dir.path());
  double largest = 0;
  const Inventory inventory = read_inventory(dir.path());
  for (const NamedTensor& tensor : inventory.tensors) {
    for (const double value : tensor.view.values()) largest = std::max(largest, std::abs(value));
  }
  EXPECT_THAT(largest, between(20'000, 65'504));
}

bool has_recipe(const std::string& preset) {
  try {
    recipe_of(preset);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

// Pinned, so that a compiler or processor that gives other bytes fails here.
// SavedFiles.FingerprintsNeverChange does the same for presets that are made from a config.
TEST(Presets, TheSameSeedGivesTheSameBytesEverywhere) {
  const std::regex later_formats(".*:(q._k|q8_0|iq4_.*|mxfp4|fp8.*)");
  loader::Fingerprint hash, of_later_formats;
  for (const Preset& preset : presets()) {
    const bool is_later = std::regex_match(preset.name, later_formats);
    if (!preset.name.starts_with("tiny:") || !(is_later || has_recipe(preset.name))) continue;
    const TempDir dir;
    write_preset(preset.name, dir.path());
    EXPECT_EQ(load_model(dir.path()).vocab, 256);
    for (const char* file : {"config.json", "model.safetensors", "model.gguf"}) {
      if (!fs::exists(dir.path() / file)) continue;
      const std::string content = test::read_file(dir.path() / file);
      (is_later ? of_later_formats : hash).add_bytes(std::as_bytes(std::span(content)));
    }
  }
  EXPECT_EQ(hash.value(), 0x07c1440ffda94961U);
  EXPECT_EQ(of_later_formats.value(), 0x686417f8b0a6a34bU);
  for (const char* preset : {"tiny:llama", "tiny:gemma3"})
    EXPECT_NE(load(preset, 1).fingerprint, load(preset, 2).fingerprint);
}

// The RMS of the difference, as a share of that of the source.
double loss_of(const Linear& quantised, const Linear& source) {
  EXPECT_TRUE(quantised.weight.quantisation());
  const std::vector<double> exact = source.weight.values();
  std::vector<double> errors = quantised.weight.values();
  std::ranges::transform(errors, exact, errors.begin(), std::minus());
  return rms(errors) / rms(exact);
}

// Each bit more halves the error, and a misplaced one would make it far larger.
TEST(Presets, QuantisedWeightsAreTheirSourceRounded) {
  const auto down = [](const Model& model) { return model.layers[1].get<Mlp>().down; };
  Recipe recipe = recipe_of("tiny:qwen3_5:q2_k");
  recipe.gguf = DType::f32;
  const TempDir dir;
  write_model(recipe, 0, dir.path());
  const Model wide = load_model(dir.path()), qwen3 = load("tiny:qwen3");
  const std::pair<std::string, double> losses[]{{"q2_k", 0.32},    {"q3_k", 0.16},    {"q4_k", 0.078},
                                                {"q5_k", 0.038},   {"q6_k", 0.019},   {"q8_0", 0.0052},
                                                {"iq4_nl", 0.083}, {"iq4_xs", 0.083}, {"mxfp4", 0.115}};
  for (const auto& [type, loss] : losses)
    EXPECT_NEAR(loss_of(down(load("tiny:qwen3_5:" + type)), down(wide)) / loss, 1, 0.1) << type;
  for (const std::string type : {"fp8", "fp8-channel", "fp8-block"})
    EXPECT_NEAR(loss_of(down(load("tiny:qwen3:" + type)), down(qwen3)) / 0.026, 1, 0.1) << type;
  const auto up = [](const Model& model) { return model.layers[1].get<Experts>().routed[3].up; };
  EXPECT_NEAR(loss_of(up(load("tiny:gpt_oss:mxfp4")), up(load("tiny:gpt_oss"))) / 0.115, 1, 0.1);
}

TEST(Presets, RealShapesHaveTheReleasedParameterCounts) {
  const std::tuple<const char*, size_t, int64_t> releases[] = {{"Qwen3.5-0.8B", 320, 752'393'024},
                                                               {"Qwen3.5-4B", 426, 4'205'751'296},
                                                               {"Qwen3-4B", 398, 4'022'468'096}};
  for (const auto& [name, tensors, parameters] : releases) {
    const std::vector<TensorPlan> plans = plan_tensors(recipe_of(name), 0);
    int64_t count = 0;
    for (const TensorPlan& plan : plans) count += element_count(plan.shape);
    EXPECT_EQ(plans.size(), tensors) << name;
    EXPECT_EQ(count, parameters) << name;
  }
}

TEST(Presets, ARealShapeLoads) {
  Recipe recipe = recipe_of("Qwen3.5-0.8B");
  if (!test::full()) {
    recipe.layers = "DA";
    recipe.vocab = 1000;
  }
  const TempDir dir;
  write_model(recipe, 0, dir.path());
  const Model model = load_model(dir.path());
  EXPECT_EQ(model.embedding.dtype, DType::bf16);
  EXPECT_EQ(model.layers.back().get<Attention>().rope.frequencies.size(), 32U);
  EXPECT_THAT(rms(model.head.weight.slice_rows(model.vocab - 10, 10).values()) * 32, between(2, 3));
}

TEST(Presets, RefusesAnUnknownNameOrAFolderInUse) {
  const TempDir dir;
  EXPECT_TRUE(is_preset("Qwen3-4B"));
  EXPECT_FALSE(is_preset("tiny:lama"));
  EXPECT_THAT([&] { write_preset("tiny:lama", dir.path()); },
              ThrowsMessage<InputError>("unknown preset 'tiny:lama'; did you mean 'tiny:llama'?"));
  test::write_file(dir.path() / "config.json", "mine");
  EXPECT_THAT([&] { write_preset("tiny:llama", dir.path()); },
              ThrowsMessage<InputError>(HasSubstr("not empty")));
  EXPECT_THAT([&] { write_preset("tiny:llama", dir.path() / "config.json"); },
              ThrowsMessage<InputError>(HasSubstr("cannot use this as a folder")));
  EXPECT_EQ(test::read_file(dir.path() / "config.json"), "mine");
}

TEST(Presets, AFailedWriteLeavesNothing) {
  const TempDir dir;
  rlimit original{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &original), 0);
  const rlimit small{100'000, original.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  EXPECT_THAT([&] { write_preset("tiny:llama", dir.path() / "model"); },
              ThrowsMessage<InputError>(HasSubstr("model.safetensors: cannot write")));
  setrlimit(RLIMIT_FSIZE, &original);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(fs::is_empty(dir.path()));
}

}  // namespace
}  // namespace firstdiff::models
