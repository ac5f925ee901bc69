#include "harness/trace/precision.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/suggest.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

using nlohmann::json;

constexpr int kStages = static_cast<int>(Stage::output) + 1;
const std::vector<std::string> kStageKeys{"activations",  "accumulate", "weights",
                                          "matmul_input", "chunk",      "rope"};

DType type_at(const json& object, const std::string& key, const std::string& origin) {
  if (const auto type = parse_float_type(text_at(object, key, origin))) return *type;
  throw InputError(origin, fmt::format("\"{}\" is {}, not bf16, f16, f32 or f64", key, object[key].dump()));
}

MatmulInput matmul_input_at(const json& object, const std::string& origin) {
  const std::string text = text_at(object, "matmul_input", origin);
  if (text == "activations") return {};
  if (text == "tf32") return {MatmulInput::tf32};
  if (text == "int8") return {MatmulInput::int8};
  if (const auto type = parse_float_type(text)) return {MatmulInput::floating, *type};
  MatmulInput input{MatmulInput::int8};
  const char* end = text.data() + text.size();
  if (text.starts_with("int8:")) {
    const auto [last, error] = std::from_chars(text.data() + 5, end, input.block);
    if (error == std::errc() && last == end && input.block > 0) return input;
  }
  throw InputError(origin, fmt::format("\"matmul_input\" is {}, not a float type, tf32, int8 or int8:<block>",
                                       object["matmul_input"].dump()));
}

bool stepped_rope_at(const json& object, const std::string& origin) {
  const std::string text = text_at(object, "rope", origin);
  if (text == "direct" || text == "stepped") return text == "stepped";
  throw InputError(origin, fmt::format("\"rope\" is {}, not direct or stepped", object["rope"].dump()));
}

// The key that gives a state's type.
const char* state_key(Stage stage) {
  if (stage == Stage::k_cache || stage == Stage::v_cache) return "kv_cache";
  if (stage == Stage::mlp_shift_state) return "shift_state";
  const bool own =
      stage == Stage::conv_state || stage == Stage::shift_state || stage == Stage::recurrent_state;
  return own ? name_of(stage).data() : nullptr;
}

// Checks the keys of the whole declaration or of one phase, and spells out each stage's shorthand.
json checked(json level, bool top, const std::string& origin) {
  std::vector<std::string> keys = kStageKeys, stages;
  keys.insert(keys.end(), {"kv_cache", "conv_state", "shift_state", "recurrent_state", "stages"});
  if (top) keys.insert(keys.end(), {"prefill", "decode"});
  require_keys(level, keys, origin);
  if (!level.contains("stages")) level["stages"] = json::object();
  stages.reserve(kStages);
  for (int i = 0; i < kStages; ++i) stages.emplace_back(name_of(static_cast<Stage>(i)));
  require_keys(level["stages"], stages, origin + ".stages");
  for (const auto& [name, value] : level["stages"].items()) {
    if (value.is_string()) value = {{"activations", value}};
    require_keys(value, kStageKeys, fmt::format("{}.stages.{}", origin, name));
  }
  return level;
}

// The most specific setting wins: a phase's stage, the stage, the phase, the whole.
Arithmetic resolve(const json& whole, const json& phase, Stage stage, const std::string& origin) {
  json s = whole;
  s.update(phase);
  if (!s.contains("accumulate"))
    s["accumulate"] = type_at(s, "activations", origin) == DType::f64 ? "f64" : "f32";
  if (const char* key = state_key(stage); key && s.contains(key)) {
    s["activations"] = info(type_at(s, key, origin)).name;
  } else if (stage == Stage::recurrent_state) {
    s["activations"] = info(type_at(s, "accumulate", origin)).name;
  }
  for (const json* level : {&whole, &phase})
    s.update(level->at("stages").value(std::string(name_of(stage)), json::object()));

  Arithmetic arithmetic{type_at(s, "activations", origin), type_at(s, "accumulate", origin)};
  if (s.contains("weights") && s["weights"] != "stored") arithmetic.weights = type_at(s, "weights", origin);
  if (s.contains("matmul_input")) arithmetic.matmul_input = matmul_input_at(s, origin);
  if (s.contains("chunk")) arithmetic.chunk = count_at(s, "chunk", origin);
  if (arithmetic.chunk < 1) throw InputError(origin, "\"chunk\" must be 1 or more");
  if (s.contains("rope")) arithmetic.stepped_rope = stepped_rope_at(s, origin);
  return arithmetic;
}

// bf16 has the fewest bits, then f16.
DType coarser(DType a, DType b) { return b == DType::bf16 || holds(a, b) ? b : a; }

Arithmetic either(const Arithmetic& a, const Arithmetic& b) {
  Arithmetic both{coarser(a.type, b.type), coarser(a.accumulate, b.accumulate), a.weights};
  if (a.weights != b.weights) {
    both.weights.reset();
    both.maybe_weights = coarser(a.weights.value_or(DType::f64), b.weights.value_or(DType::f64));
  }
  both.matmul_input = a.matmul_input.kind > b.matmul_input.kind ? a.matmul_input : b.matmul_input;
  both.chunk = std::max(a.chunk, b.chunk);
  both.stepped_rope = a.stepped_rope || b.stepped_rope;
  return both;
}

}  // namespace

Precision Precision::parse(const json& declared, const std::string& origin) {
  const json whole = checked(declared, true, origin);
  const json prefill = checked(whole.value("prefill", json::object()), false, origin + ".prefill");
  const json decode = checked(whole.value("decode", json::object()), false, origin + ".decode");
  Precision precision;
  precision.text_ = declared.dump();
  precision.activations_ = type_at(whole, "activations", origin);
  auto& [in_prefill, in_decode, in_unknown] = precision.phases_;
  for (int i = 0; i < kStages; ++i) {
    in_prefill[i] = resolve(whole, prefill, static_cast<Stage>(i), origin);
    in_decode[i] = resolve(whole, decode, static_cast<Stage>(i), origin);
    in_unknown[i] = either(in_prefill[i], in_decode[i]);
  }
  return precision;
}

Precision Precision::of(DType activations) {
  return parse({{"activations", info(activations).name}}, "precision");
}

}  // namespace firstdiff
