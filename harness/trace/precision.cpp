#include "harness/trace/precision.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "core/suggest.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

using nlohmann::json;

const std::vector<std::string> kStageKeys{"activations", "accumulate", "weights",     "matmul_input",
                                          "chunk",       "rope",       "accumulator", "approximate"};

DType type_at(const json& object, const std::string& key, const std::string& origin) {
  if (const auto type = parse_float_type(text_at(object, key, origin))) return *type;
  throw InputError(origin, fmt::format("\"{}\" is {}, not bf16, f16, f32 or f64", key, object[key].dump()));
}

std::optional<NumberFormat> matmul_input_at(const json& object, const std::string& origin) {
  const std::string text = text_at(object, "matmul_input", origin);
  if (text == "activations") return std::nullopt;
  if (const auto format = NumberFormat::parse(text)) return format;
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

StageInfo common_info(Stage stage) {
  return {.id = {kNoLayer, stage}, .kind = common_kind(stage), .role = common_role(stage)};
}

// Checks the keys of the whole declaration or of one phase, and spells out each stage's shorthand. Without a
// schema, any well-formed name may be a stage.
json checked(json level, bool top, const Schema* schema, const std::string& origin) {
  std::vector<std::string> keys = kStageKeys, stages;
  keys.insert(keys.end(), {"kv_cache", "conv_state", "shift_state", "recurrent_state", "stages"});
  if (top) keys.insert(keys.end(), {"prefill", "decode"});
  require_keys(level, keys, origin);
  if (!level.contains("stages")) level["stages"] = json::object();
  for (const Stage stage : common_stages()) stages.emplace_back(name_of(stage));
  for (const auto& item : level["stages"].items()) {
    const auto stage = parse_stage(item.key());
    if (stage && (!schema || schema->has_stage(*stage))) stages.push_back(item.key());
  }
  require_keys(level["stages"], stages, origin + ".stages");
  for (const auto& [name, value] : level["stages"].items()) {
    if (value.is_string()) value = {{"activations", value}};
    require_keys(value, kStageKeys, fmt::format("{}.stages.{}", origin, name));
  }
  return level;
}

// The most specific setting wins: a phase's stage, the stage, the phase, the whole.
Arithmetic resolve(const json& whole, const json& phase, const StageInfo& stage, const std::string& origin) {
  json s = whole;
  s.update(phase);
  if (!s.contains("accumulate"))
    s["accumulate"] = type_at(s, "activations", origin) == DType::f64 ? "f64" : "f32";
  if (const char* key = precision_key(stage); key && s.contains(key)) {
    s["activations"] = info(type_at(s, key, origin)).name;
  } else if (stage.kind == StageKind::accumulated) {
    s["activations"] = info(type_at(s, "accumulate", origin)).name;
  }
  for (const json* level : {&whole, &phase})
    s.update(level->at("stages").value(std::string(name_of(stage.id.stage)), json::object()));

  Arithmetic arithmetic{type_at(s, "activations", origin), type_at(s, "accumulate", origin)};
  if (s.contains("weights") && s["weights"] != "stored") arithmetic.weights = type_at(s, "weights", origin);
  if (s.contains("matmul_input")) arithmetic.matmul_input = matmul_input_at(s, origin);
  if (s.contains("chunk")) arithmetic.chunk = count_at(s, "chunk", origin);
  if (arithmetic.chunk < 1) throw InputError(origin, "\"chunk\" must be 1 or more");
  arithmetic.stepped_rope = departs_at(s, "rope", "direct", "stepped", origin);
  arithmetic.truncates = departs_at(s, "accumulator", "nearest", "truncating", origin);
  read_approximations(s, origin, arithmetic);
  arithmetic.role = stage.role;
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
  const bool first_is_coarser =
      a.matmul_input && (!b.matmul_input || a.matmul_input->element > b.matmul_input->element);
  both.matmul_input = first_is_coarser ? a.matmul_input : b.matmul_input;
  both.role = a.role;
  both.chunk = std::max(a.chunk, b.chunk);
  both.stepped_rope = a.stepped_rope || b.stepped_rope;
  both.truncates = a.truncates || b.truncates;
  both.fast_tanh = a.fast_tanh || b.fast_tanh;
  both.fast_sincos = a.fast_sincos || b.fast_sincos;
  return both;
}

// A declaration whose keys have been checked.
struct Declaration {
  Declaration(const json& declared, const Schema* schema, const std::string& origin)
      : origin(origin),
        whole(checked(declared, true, schema, origin)),
        prefill(checked(whole.value("prefill", json::object()), false, schema, origin + ".prefill")),
        decode(checked(whole.value("decode", json::object()), false, schema, origin + ".decode")) {}

  std::array<Arithmetic, 3> by_phase(const StageInfo& stage) const {
    const Arithmetic in_prefill = resolve(whole, prefill, stage, origin);
    Arithmetic in_decode = resolve(whole, decode, stage, origin);
    const Arithmetic in_unknown = either(in_prefill, in_decode);
    // Only a chunk of tokens puts a scan on tensor cores.
    if (stage.role == Role::scan && in_decode.matmul_input && in_decode.matmul_input->is_tensor_core_input())
      in_decode.matmul_input.reset();
    return {in_prefill, in_decode, in_unknown};
  }

  const std::string& origin;
  const json whole, prefill, decode;
};

// The type of most of a phase's activations, and the coarsest if that is another.
std::string types_in(const Arithmetics& phase) {
  std::vector<DType> types;
  for (const Stage stage : common_stages()) {
    if (common_kind(stage) == StageKind::activation) types.push_back(phase.of(stage).type);
  }
  const DType most = std::ranges::max(types, {}, [&](DType type) { return std::ranges::count(types, type); });
  const DType coarsest = std::accumulate(types.begin(), types.end(), most, coarser);
  return most == coarsest ? std::string(info(most).name)
                          : fmt::format("{} (partly {})", info(most).name, info(coarsest).name);
}

}  // namespace

const char* precision_key(const StageInfo& stage) {
  if (stage.kind == StageKind::cache) return stage.is_internal ? nullptr : "kv_cache";
  if (stage.kind == StageKind::window) return stage.role == Role::token_shift ? "shift_state" : "conv_state";
  return stage.kind == StageKind::accumulated ? "recurrent_state" : nullptr;
}

size_t Arithmetics::index_of(Stage stage) const {
  if (is_common(stage)) return static_cast<size_t>(stage);
  return size() - static_cast<size_t>(others.end() - std::ranges::find(others, stage));
}

Precision Precision::parse(const json& declared, const std::string& origin) {
  const Declaration declaration(declared, nullptr, origin);
  Precision precision;
  precision.text_ = declared.dump();
  precision.origin_ = origin;
  precision.activations_ = type_at(declaration.whole, "activations", origin);
  for (const Stage stage : common_stages()) {
    const auto by_phase = declaration.by_phase(common_info(stage));
    for (size_t i = 0; i < by_phase.size(); ++i) precision.phases_[i].push_back(by_phase[i]);
  }
  return precision;
}

Arithmetics Precision::in(Phase phase, const Schema& schema) const {
  const Declaration declaration(json::parse(text_), &schema, origin_);
  Arithmetics all = in(phase);
  std::set<Stage> seen;
  for (const StageInfo& stage : schema.all()) {
    if (is_common(stage.id.stage) || !seen.insert(stage.id.stage).second) continue;
    all.others.push_back(stage.id.stage);
    all.push_back(declaration.by_phase(stage)[static_cast<size_t>(phase)]);
  }
  return all;
}

std::string Precision::summary() const {
  const std::string prefill = types_in(in(Phase::prefill)), decode = types_in(in(Phase::decode));
  return prefill == decode ? prefill : fmt::format("{} prefill and {} decode", prefill, decode);
}

Precision Precision::of(DType activations) {
  return parse({{"activations", info(activations).name}}, "precision");
}

}  // namespace firstdiff
