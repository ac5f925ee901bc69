#include "harness/trace/precision.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/error.h"
#include "core/json.h"
#include "core/suggest.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

using nlohmann::json;

constexpr int kStages = static_cast<int>(Stage::output) + 1;
const std::vector<std::string> kStageKeys{"activations", "accumulate", "weights",     "matmul_input",
                                          "chunk",       "rope",       "accumulator", "approximate"};

DType type_at(const json& object, const std::string& key, const std::string& origin) {
  if (const auto type = parse_float_type(text_at(object, key, origin))) return *type;
  throw InputError(origin, fmt::format("\"{}\" is {}, not bf16, f16, f32 or f64", key, object[key].dump()));
}

MatmulInput matmul_input_at(const json& object, const std::string& origin) {
  const std::string text = text_at(object, "matmul_input", origin);
  if (text == "activations") return {};
  if (text == "tf32") return {MatmulInput::tf32};
  if (text == "3xtf32") return {MatmulInput::tf32x3};
  if (text == "int8") return {MatmulInput::int8};
  if (const auto type = parse_float_type(text)) return {MatmulInput::floating, *type};
  MatmulInput input{MatmulInput::int8};
  const char* end = text.data() + text.size();
  if (text.starts_with("int8:")) {
    const auto [last, error] = std::from_chars(text.data() + 5, end, input.block);
    if (error == std::errc() && last == end && input.block > 0) return input;
  }
  throw InputError(origin,
                   fmt::format("\"matmul_input\" is {}, not a float type, tf32, 3xtf32, int8 or int8:<block>",
                               object["matmul_input"].dump()));
}

// Whether a key that takes one of two words has the other one. If it is missing, it has the usual one.
bool departs_at(const json& object, const std::string& key, const char* usual, const char* other,
                const std::string& origin) {
  if (!object.contains(key)) return false;
  const std::string text = text_at(object, key, origin);
  if (text == usual || text == other) return text == other;
  throw InputError(origin, fmt::format("\"{}\" is {}, not {} or {}", key, object[key].dump(), usual, other));
}

void read_approximations(const json& object, const std::string& origin, Arithmetic& arithmetic) {
  if (!object.contains("approximate")) return;
  for (const json& function : list_at(object, "approximate", origin)) {
    if (function != "tanh" && function != "sincos")
      throw InputError(origin, fmt::format("\"approximate\" lists {}, not tanh or sincos", function.dump()));
    (function == "tanh" ? arithmetic.fast_tanh : arithmetic.fast_sincos) = true;
  }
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
  arithmetic.stepped_rope = departs_at(s, "rope", "direct", "stepped", origin);
  arithmetic.truncates = departs_at(s, "accumulator", "nearest", "truncating", origin);
  read_approximations(s, origin, arithmetic);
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
  both.truncates = a.truncates || b.truncates;
  both.fast_tanh = a.fast_tanh || b.fast_tanh;
  both.fast_sincos = a.fast_sincos || b.fast_sincos;
  return both;
}

// The type of most of a phase's activations, and the coarsest if that is another.
std::string types_in(const Arithmetics& phase) {
  std::vector<DType> types;
  for (int i = 0; i < kStages; ++i) {
    if (!state_key(static_cast<Stage>(i))) types.push_back(phase[i].type);
  }
  const DType most = std::ranges::max(types, {}, [&](DType type) { return std::ranges::count(types, type); });
  const DType coarsest = std::accumulate(types.begin(), types.end(), most, coarser);
  return most == coarsest ? std::string(info(most).name)
                          : fmt::format("{} (partly {})", info(most).name, info(coarsest).name);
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
  // Only a chunk of tokens puts a scan on tensor cores.
  MatmulInput& scan = in_decode[static_cast<size_t>(Stage::scan)].matmul_input;
  if (scan.kind == MatmulInput::tf32 || scan.kind == MatmulInput::tf32x3) scan = {};
  return precision;
}

std::string Precision::summary() const {
  const std::string prefill = types_in(in(Phase::prefill)), decode = types_in(in(Phase::decode));
  return prefill == decode ? prefill : fmt::format("{} prefill and {} decode", prefill, decode);
}

Precision Precision::of(DType activations) {
  return parse({{"activations", info(activations).name}}, "precision");
}

}  // namespace firstdiff
