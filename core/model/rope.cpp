// RoPE: its settings in both formats, and the frequencies that each kind of scaling gives.
#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <numbers>

#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

constexpr std::string_view kOriginalContext = "original_max_position_embeddings";
constexpr std::string_view kContext = "max_position_embeddings";
constexpr std::string_view kRotaryFraction = "partial_rotary_factor";

Rope plain_rope(double theta, int width) {
  const int pairs = width / 2;
  Rope rope{.frequencies = Parameters(pairs), .theta = theta};
  for (int m = 0; m < pairs; ++m) rope.frequencies[m] = std::pow(theta, -static_cast<double>(m) / pairs);
  return rope;
}

void slow_down(Rope& rope, double factor) {
  for (double& frequency : rope.frequencies) frequency /= factor;
}

// Llama 3 and YaRN let fast pairs keep their frequency, slow the slow ones by `factor`, and blend those
// between.
double blended(double frequency, double kept, double factor) {
  kept = std::clamp(kept, 0.0, 1.0);
  return frequency * (kept + (1 - kept) / factor);
}

void scale_by(const Yarn& yarn, Rope& rope) {
  rope.frequencies = yarn.frequencies(rope.theta, static_cast<int>(rope.frequencies.size()));
  rope.yarn = yarn;
}

// YaRN's attention factor
double magnitude(double factor, double multiplier = 1) {
  return factor <= 1 ? 1 : 1 + 0.1 * multiplier * std::log(factor);
}

Parameters divided(Parameters frequencies, const Parameters& divisors) {
  for (size_t m = 0; m < frequencies.size(); ++m) frequencies[m] /= divisors[m];
  return frequencies;
}

// One object of rotary settings in config.json.
class RopeReader {
 public:
  RopeReader(const Loader& m, Settings rope, const RopeRule& rule)
      : m_(m),
        config_(m.config),
        rope_(std::move(rope)),
        rule_(rule),
        key_(rope_.either("rope_type", "type")) {}

  RopeSettings read(int head_size) {
    if (!rope_.has(key_)) rope_.require({"factor", "1", "rotary scaling with no rope_type"});
    std::string type = rope_.text(key_, "default");
    if (type == "su" || (type == "yarn" && rope_.has("long_factor"))) type = "longrope";  // Phi-3's old names
    const double theta = rope_.has("rope_theta") ? rope_.positive("rope_theta")
                                                 : config_.positive(rule_.theta_key, rule_.theta);
    result_.rope = plain_rope(rule_.forced_theta.value_or(theta),
                              type == "proportional" ? even(head_size, head_size) : width(head_size));
    result_.rope.interleaved = rule_.pairs == RopeRule::interleaved;
    scale(type);
    if (type != "default" && rope_.number("mscale_all_dim", 0) != 0)
      result_.score_factor =
          std::pow(magnitude(rope_.positive("factor"), rope_.positive("mscale_all_dim")), 2);
    if (rule_.grows) result_.growth_rate = rope_.number("llama_4_scaling_beta", 0);
    if (result_.growth_rate != 0) result_.original_context = original_context();
    refuse_the_rest();
    return result_;
  }

  // The factor, the low and high frequency factors, and the original context
  const std::vector<double>& llama3() const { return llama3_; }
  bool is_scaled_otherwise() const { return scaled_otherwise_; }

 private:
  // In transformers a null takes the place of the family's default, and then the whole head turns.
  double fraction() const {
    const double usual = config_.is_null(kRotaryFraction) ? 1 : rule_.fraction.value_or(1);
    const double share = of_fraction().positive(kRotaryFraction, usual);
    if (share > 1) of_fraction().fail(kRotaryFraction, "must be at most 1");
    return share;
  }
  const Settings& of_fraction() const { return rope_.has(kRotaryFraction) ? rope_ : config_; }

  int width(int head_size) const {
    if (fraction() != 1 && !rule_.fraction)
      of_fraction().refuse(kRotaryFraction, fmt::format("partial rotation in {}", m_.family.name));
    return even(head_size, static_cast<int>(head_size * fraction()));
  }

  int even(int head_size, int width) const {
    if (width > 0 && width % 2 == 0) return width;
    config_.fail("head_dim", fmt::format("({}) gives a rotary width of {}, which must be even and positive",
                                         head_size, width));
  }

  // transformers prefers a value beside the rotary settings to the one among them.
  int original_context() const {
    if (config_.has(kOriginalContext)) return config_.integer(kOriginalContext, 1, INT_MAX);
    if (rope_.has(kOriginalContext) || !config_.has(kContext))
      return rope_.integer(kOriginalContext, 1, INT_MAX);
    return config_.integer(kContext, 1, INT_MAX);
  }

  double factor_or_ratio() const {
    return rope_.has("factor") ? rope_.positive("factor") : config_.positive(kContext) / original_context();
  }

  void scale(const std::string& type) {
    Rope& rope = result_.rope;
    const bool is_idle = rope_.holds("factor", "1") &&
                         (type == "linear" || (type == "yarn" && rope_.positive("attention_factor", 1) == 1));
    if (type == "default" || is_idle) return;
    if (type == "llama3") return scale_as_llama3();
    scaled_otherwise_ = true;
    if (type == "linear") return slow_down(rope, rope_.positive("factor"));
    if (type == "yarn") return scale_as_yarn();
    if (type == "longrope") return scale_as_longrope();
    if (type == "dynamic") {
      rope.context = config_.integer(kContext, 1, INT_MAX);
      rope.dynamic_factor = rope_.positive("factor");
    } else if (type == "proportional") {  // the slowest pairs stand still
      const auto turning = static_cast<int>(fraction() * static_cast<double>(rope.frequencies.size()));
      std::fill(rope.frequencies.begin() + turning, rope.frequencies.end(), 0);
      slow_down(rope, rope_.positive("factor", 1));
    } else {
      rope_.refuse(key_, "rotary scaling other than linear, llama3, yarn, longrope, dynamic or proportional");
    }
  }

  void scale_as_llama3() {
    const double factor = rope_.positive("factor"), low = rope_.positive("low_freq_factor"),
                 high = rope_.positive("high_freq_factor"), context = original_context();
    if (high < low) rope_.fail("high_freq_factor", "must not be less than low_freq_factor");
    for (double& f : result_.rope.frequencies) {
      const double turns = context * f / (2 * std::numbers::pi);
      f = blended(f, turns >= high ? 1 : (turns - low) / (high - low), factor);
    }
    result_.rope.scaled_from = original_context();
    llama3_ = {factor, low, high, context};
  }

  // A 0 counts as absent.
  void scale_as_yarn() {
    const auto or_else = [&](std::string_view key, double usual) {
      return rope_.number(key, 0) == 0 ? usual : rope_.positive(key);
    };
    const Yarn yarn{factor_or_ratio(), static_cast<double>(original_context()), or_else("beta_fast", 32),
                    or_else("beta_slow", 1), rope_.flag("truncate", true)};
    if (result_.rope.theta == 1) config_.fail(rule_.theta_key, "must not be 1 under YaRN");
    scale_by(yarn, result_.rope);
    const double own = or_else("mscale", 0), all = or_else("mscale_all_dim", 0);
    const double usual = own != 0 && all != 0 ? magnitude(yarn.factor, own) / magnitude(yarn.factor, all)
                                              : magnitude(yarn.factor);
    result_.rope.amplitude = rope_.positive("attention_factor", usual);
  }

  void scale_as_longrope() {
    Rope& rope = result_.rope;
    const auto divisors = [&](std::string_view key) {
      const Parameters values = rope_.numbers(key);
      if (values.size() != rope.frequencies.size() || std::ranges::min(values) <= 0 ||
          std::isinf(std::ranges::max(values)))
        rope_.fail(key, fmt::format("must be a list of {} positive numbers", rope.frequencies.size()));
      return values;
    };
    rope.long_frequencies = divided(rope.frequencies, divisors("long_factor"));
    rope.frequencies = divided(rope.frequencies, divisors("short_factor"));
    rope.context = std::max(2, original_context());
    const double growth = std::log(std::max(1.0, factor_or_ratio())) / std::log(rope.context);
    rope.amplitude = rope_.positive("attention_factor", std::sqrt(1 + growth));
  }

  // The three position axes of mrope are equal for text. The rest tune a scaling that is not in force.
  void refuse_the_rest() const {
    rope_.ignore({"mrope_section", "mrope_interleaved", "type", "factor", kOriginalContext, kContext,
                  "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"});
    if (!rope_.is_read("attention_factor"))
      rope_.require({"attention_factor", "1", "scaled rotary embeddings"});
    for (const std::string& key : rope_.unread_keys()) rope_.refuse(key, "an unknown rotary setting");
  }

  const Loader& m_;
  const Settings& config_;
  Settings rope_;
  RopeRule rule_;
  std::string_view key_;
  RopeSettings result_;
  std::vector<double> llama3_;
  bool scaled_otherwise_ = false;
};

bool states_object(const Settings& config, std::string_view key) {
  return config.states(key) && !config.holds(key, "{}");
}

// Engines differ on which of the two wins, so they must agree.
[[noreturn]] void refuse_two_scalings(const Settings& config) {
  config.refuse("rope_scaling", "rope_parameters gives other frequencies; delete one of the two");
}

RopeSettings read_hf_rope(Loader& m, int head_size, const RopeRule& rule) {
  const Settings& config = m.config;
  const bool is_old = states_object(config, "rope_scaling");
  const Settings rope = config.object(is_old ? "rope_scaling" : "rope_parameters");
  RopeReader reader(m, rope, rule);
  const RopeSettings result = reader.read(head_size);
  if (is_old && states_object(config, "rope_parameters") &&
      RopeReader(m, config.object("rope_parameters"), rule).read(head_size) != result)
    refuse_two_scalings(config);

  m.legacy.llama3 = reader.llama3();
  m.legacy.is_newer = m.legacy.is_newer || reader.is_scaled_otherwise();
  if (config.is_null(kRotaryFraction) && !rope.has(kRotaryFraction))
    m.legacy.first_rotary_width = std::floor(head_size * rule.fraction.value_or(1));
  if (!reader.llama3().empty() && rope.has(kOriginalContext))
    m.legacy.first_original_context = rope.positive(kOriginalContext);
  return result;
}

// `suffix` is "_swa" for the keys of sliding layers.
RopeSettings read_gguf_plain_rope(const Loader& m, int head_size, const RopeRule& rule,
                                  std::string_view suffix, double theta) {
  const Settings& keys = m.config;
  const std::string own_key = fmt::format("rope.dimension_count{}", suffix);
  const std::string_view key = keys.either(own_key, "rope.dimension_count");
  const int width = keys.integer(key, 1, head_size, head_size);
  if (width != head_size && !rule.fraction)
    keys.refuse(key, fmt::format("partial rotation in {}", m.family.name));
  if (width % 2 != 0) keys.fail(key, fmt::format("({}) must be even", width));
  RopeSettings result{plain_rope(keys.positive(fmt::format("rope.freq_base{}", suffix), theta), width),
                      rule.pairs == RopeRule::permuted_in_gguf};
  result.rope.interleaved = rule.pairs != RopeRule::halves;
  return result;
}

// The file keeps only DeepSeek's mscale_all_dim, which is taken for its mscale too.
void scale_as_gguf_yarn(const Loader& m, const Settings& scaling, double factor, RopeSettings& result) {
  const Yarn yarn{factor, static_cast<double>(result.original_context),
                  scaling.positive("yarn_beta_fast", 32), scaling.positive("yarn_beta_slow", 1),
                  scaling.flag("yarn_truncate", true)};
  if (result.rope.theta == 1) m.config.fail("rope.freq_base", "must not be 1 under YaRN");
  scale_by(yarn, result.rope);
  const bool is_latent = m.config.has("attention.kv_lora_rank");
  const double multiplier = scaling.number("yarn_log_multiplier", 0) * (is_latent ? 10 : 1);
  result.rope.amplitude = scaling.positive("yarn_attn_factor", multiplier != 0 ? 1 : magnitude(factor));
  if (multiplier != 0) result.score_factor = std::pow(magnitude(factor, multiplier), 2);
}

// The type "none" switches the factor off. To llama.cpp, a factor of 0 is one that is not set.
RopeSettings read_gguf_rope(Loader& m, int head_size, const RopeRule& rule) {
  const Settings &keys = m.config, scaling = keys.with_prefix("rope.scaling.");
  RopeSettings result = read_gguf_plain_rope(m, head_size, rule, "", 10000);
  result.original_context =
      scaling.integer("original_context_length", 0, INT_MAX, keys.integer("context_length", 0, INT_MAX, 0));
  const std::string type = scaling.text("type", "linear");
  const bool has_divisors = m.weights.has("rope_factors_long.weight");
  if (type != "none" && type != "linear" && type != "yarn" && (type != "longrope" || !has_divisors))
    scaling.refuse("type", "rotary scaling other than linear, yarn or longrope with its factors");
  const std::string_view factor_key = keys.either("rope.scaling.factor", "rope.scale_linear");
  keys.ignore({"rope.scale_linear"});
  const double factor = keys.number(factor_key, 0) == 0 || type == "none" ? 1 : keys.positive(factor_key);
  if (rule.grows) result.growth_rate = keys.number("attention.temperature_scale", 0);
  if (((type == "yarn" && factor != 1) || has_divisors || result.growth_rate != 0) &&
      result.original_context == 0)
    scaling.fail("original_context_length", "is missing");
  if (type == "linear") slow_down(result.rope, factor);
  if (type == "yarn" && factor != 1) scale_as_gguf_yarn(m, scaling, factor, result);
  result.rope.amplitude *= scaling.positive("attn_factor", 1);
  m.legacy.is_newer = m.legacy.is_newer || factor != 1 || result.rope.amplitude != 1 || has_divisors;
  return result;
}

// llama.cpp has a pair stand still by giving it a huge divisor.
Parameters take_divisors(const Scope& root, std::string_view name, int64_t pairs) {
  constexpr double kStill = 1e29;
  const NamedTensor tensor = root.take({"", name}, {pairs});
  Parameters divisors = tensor.view.values();
  for (double& divisor : divisors) {
    if (!(divisor > 0)) root.loader().weights.fail(tensor.name, "must be positive");
    if (divisor > kStill) divisor = HUGE_VAL;
  }
  return divisors;
}

}  // namespace

RopeSettings read_rope(Loader& m, int head_size, const RopeRule& rule) {
  RopeSettings result = m.is_gguf() ? read_gguf_rope(m, head_size, rule) : read_hf_rope(m, head_size, rule);
  m.legacy.rotary_width = 2 * static_cast<int>(result.rope.frequencies.size());
  m.legacy.theta = result.rope.theta;
  m.legacy.interleaved = result.rope.interleaved;
  return result;
}

TwoRopes read_two_ropes(Loader& m, int global_head_size, const RopeRule& global, int sliding_head_size,
                        const RopeRule& sliding) {
  if (m.is_gguf()) {
    TwoRopes ropes{read_gguf_rope(m, global_head_size, global)};
    const double theta = sliding.theta_key == global.theta_key ? ropes.global.rope.theta : sliding.theta;
    ropes.sliding = read_gguf_plain_rope(m, sliding_head_size, sliding, "_swa", theta);
    ropes.sliding.takes_divisors = false;
    return ropes;
  }
  const Settings both = m.config.object("rope_parameters"), scaling = m.config.object("rope_scaling");
  TwoRopes ropes{RopeReader(m, both.object("full_attention"), global).read(global_head_size),
                 RopeReader(m, both.object("sliding_attention"), sliding).read(sliding_head_size)};
  both.ignore({kOriginalContext});
  for (const std::string& key : both.unread_keys())
    both.refuse(key, "a rotary setting that names no type of layer");
  if (scaling.unread_keys().empty()) return ropes;

  const RopeSettings scaled = RopeReader(m, scaling, global).read(global_head_size);
  if (!scaling.has("rope_type") && scaling.text("type", "default") != "default")
    scaling.refuse("type", "transformers ignores it in this family; call it rope_type");
  if (both.has("full_attention") && scaled != ropes.global) refuse_two_scalings(m.config);
  ropes.global = scaled;
  return ropes;
}

Rope bind_rope(const Scope& scope, const RopeSettings& settings) {
  Rope rope = settings.rope;
  const auto pairs = std::ssize(rope.frequencies);
  if (pairs == 0) return {.theta = rope.theta, .interleaved = rope.interleaved};
  const Scope root(scope.loader(), kNoLayer, "", "");
  const auto divide_by = [&](std::string_view name) {
    const bool applies = settings.takes_divisors && root.has({"", name});
    return applies ? divided(rope.frequencies, take_divisors(root, name, pairs)) : Parameters();
  };
  if (Parameters longer = divide_by("rope_factors_long.weight"); !longer.empty()) {
    rope.long_frequencies = std::move(longer);
    rope.frequencies = divided(rope.frequencies, take_divisors(root, "rope_factors_short.weight", pairs));
    rope.context = settings.original_context;
  } else if (Parameters slowed = divide_by("rope_freqs.weight"); !slowed.empty()) {
    rope.frequencies = std::move(slowed);
  }
  scope.small({Stage::q_rope, "rope.frequencies", WeightKind::computed}, "", rope.frequencies);
  scope.small({Stage::q_rope, "long_rope.frequencies", WeightKind::computed}, "", rope.long_frequencies);
  scope.optional_setting("rope.interleaved", rope.interleaved && !settings.permuted ? 1 : 0, 0);
  // As a float, because the last bit of log() differs between libraries.
  scope.optional_setting("rope.amplitude", static_cast<float>(rope.amplitude), 1);
  scope.optional_setting("rope.context", rope.context, 0);
  scope.optional_setting("rope.dynamic_factor", rope.dynamic_factor, 1);
  return rope;
}

}  // namespace firstdiff::loader

firstdiff::Parameters firstdiff::Yarn::frequencies(double theta, int pairs) const {
  const auto pair_with = [&](double turns) {
    return pairs * std::log(context / (turns * 2 * std::numbers::pi)) / std::log(theta);
  };
  const double low = std::max(truncate ? std::floor(pair_with(fast)) : pair_with(fast), 0.0);
  double high = std::min(truncate ? std::ceil(pair_with(slow)) : pair_with(slow), 2.0 * pairs - 1);
  if (high == low) high += 0.001;
  Parameters result = loader::plain_rope(theta, 2 * pairs).frequencies;
  for (int m = 0; m < pairs; ++m)
    result[m] = loader::blended(result[m], 1 - (m - low) / (high - low), factor);
  return result;
}
