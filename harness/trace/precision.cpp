#include "harness/trace/precision.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "core/suggest.h"
#include "core/text.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

using nlohmann::json;

const std::vector<std::string> kStageKeys{
    "activations", "accumulate",  "weights",  "matmul_input", "chunk",       "rope",    "accumulator",
    "rounding",    "approximate", "kv_cache", "kv_scale",     "kv_rotation", "kv_fresh"};

std::optional<int> whole_number(std::string_view text) {
  int value = 0;
  const auto [last, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && last == text.data() + text.size() && value >= 0 ? std::optional(value)
                                                                                 : std::nullopt;
}

DType type_at(const json& object, const std::string& key, const std::string& origin) {
  if (const auto type = parse_float_type(text_at(object, key, origin))) return *type;
  throw InputError(origin, fmt::format("\"{}\" is {}, not bf16, f16, f32 or f64", key, object[key].dump()));
}

std::optional<NumberFormat> matmul_input_at(const json& object, const std::string& origin) {
  const std::string text = text_at(object, "matmul_input", origin);
  if (text == "activations") return std::nullopt;
  if (const auto format = NumberFormat::parse(text)) return format;
  throw InputError(origin, fmt::format("\"matmul_input\" is {}, not a float type, tf32, 3xtf32, q8_0, q8_1, "
                                       "q8_k, int8, fp8_e4m3 or fp8_e5m2; "
                                       "the last three may end in :<block> or :row",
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

// The keys that go with a quantiser are checked even where there is none.
std::optional<Quantiser> quantiser_at(const json& object, const std::string& origin) {
  const bool is_quantised = object.contains("kv_cache");
  std::optional<Quantiser> found =
      is_quantised ? Quantiser::parse(text_at(object, "kv_cache", origin)) : Quantiser();
  if (!found) {
    throw InputError(
        origin,
        fmt::format("\"kv_cache\" is {}, not a float type, fp8_e4m3, fp8_e5m2, q8_0, q5_0, q5_1, q4_0, "
                    "q4_1, iq4_nl, int8:<block> or affine<bits>:<group>",
                    object["kv_cache"].dump()));
  }
  if (const json scale = object.value("kv_scale", json()); !scale.is_null()) {
    const json all = scale.is_array() ? scale : json::array({scale});
    const auto is_scale = [](const json& each) { return each.is_number() && each >= 1e-30 && each <= 1e30; };
    if (scale != "dynamic" && (all.empty() || !std::all_of(all.begin(), all.end(), is_scale)))
      throw InputError(
          origin, "\"kv_scale\" must be a positive number, a list with one for each head, or \"dynamic\"");
    if (found->rule == Quantiser::float8 && scale != "dynamic")
      found->scales = all.get<std::vector<double>>();
    if (scale == "dynamic") found->scales.clear();
    found->scale_declared = true;
  }
  if (object.contains("kv_rotation")) found->rotation = count_at(object, "kv_rotation", origin);
  if (found->rotation != 0 && !std::has_single_bit(static_cast<unsigned>(found->rotation)))
    throw InputError(origin, "\"kv_rotation\" must be a power of two, or 0 for none");
  found->fresh_exact = departs_at(object, "kv_fresh", "quantised", "unquantised", origin);
  return is_quantised ? found : std::nullopt;
}

StageInfo common_info(Stage stage) {
  return {.id = {kNoLayer, stage}, .kind = common_kind(stage), .role = common_role(stage)};
}

// Checks the keys of the whole declaration or of one phase, and spells out each stage's shorthand. Without a
// schema, any well-formed name may be a stage.
json checked(json level, bool top, const Schema* schema, const std::string& origin) {
  std::vector<std::string> keys = kStageKeys, stages;
  keys.insert(keys.end(), {"conv_state", "shift_state", "recurrent_state", "stages"});
  if (top) keys.insert(keys.end(), {"prefill", "decode", "layers"});
  require_keys(level, keys, origin);
  if (!level.contains("stages")) level["stages"] = json::object();
  for (const Stage stage : common_stages()) stages.emplace_back(name_of(stage));
  for (const auto& item : level["stages"].items()) {
    const auto stage = parse_stage(item.key());
    if (stage && (!schema || schema->has_stage(*stage))) stages.push_back(item.key());
  }
  require_keys(level["stages"], stages, origin + ".stages");
  for (const auto& [name, value] : level["stages"].items()) {
    if (value.is_string())
      value = {{Quantiser::parse(value.get<std::string>()) ? "kv_cache" : "activations", value}};
    require_keys(value, kStageKeys, fmt::format("{}.stages.{}", origin, name));
  }
  return level;
}

// The settings that hold for a stage. The most specific wins: a phase's stage, the stage, the phase, the
// whole. "activations" then has the type of the stage's own values, and "kv_cache" is there only if it is
// quantised.
json settings_of(const json& general, json own, const StageInfo& stage, const std::string& origin) {
  json s = general;
  if (!s.contains("accumulate"))
    s["accumulate"] = type_at(s, "activations", origin) == DType::f64 ? "f64" : "f32";
  const char* key = precision_key(stage);
  const bool is_cache = key && stage.kind == StageKind::cache;
  if (own.contains("kv_cache") && !is_cache)
    throw InputError(origin, fmt::format("stage {} is no cache, so it cannot be {}", name_of(stage.id.stage),
                                         own["kv_cache"].dump()));
  if (!is_cache || own.contains("activations")) s.erase("kv_cache");
  if (own.contains("kv_cache")) s["kv_cache"] = own["kv_cache"];
  own.erase("kv_cache");
  if (key && s.contains(key) && (!is_cache || parse_float_type(text_at(s, key, origin)))) {
    s["activations"] = info(type_at(s, key, origin)).name;
    s.erase(key);
  } else if (stage.kind == StageKind::accumulated) {
    s["activations"] = info(type_at(s, "accumulate", origin)).name;
  }
  s.update(own);
  return s;
}

Arithmetic resolve(const json& whole, const json& phase, const StageInfo& stage, const std::string& origin) {
  json general = json::object(), own = json::object();
  for (const json* level : {&whole, &phase}) {
    for (const auto& item : level->items()) {
      if (!item.value().is_object() ||
          (item.key() != "stages" && item.key() != "prefill" && item.key() != "decode"))
        general[item.key()] = item.value();
    }
    const json more = level->at("stages").value(std::string(name_of(stage.id.stage)), json::object());
    if (more.contains("activations")) own.erase("kv_cache");
    own.update(more);
  }
  const json s = settings_of(general, own, stage, origin);

  Arithmetic arithmetic{type_at(s, "activations", origin), type_at(s, "accumulate", origin)};
  arithmetic.cache = quantiser_at(s, origin);
  arithmetic.own_matmul_input = own.contains("matmul_input");
  arithmetic.exact_weights = s.contains("weights") && s["weights"] == "stored";
  if (s.contains("weights") && s["weights"] != "stored") arithmetic.weights = type_at(s, "weights", origin);
  if (s.contains("matmul_input")) arithmetic.matmul_input = matmul_input_at(s, origin);
  if (s.contains("chunk")) arithmetic.chunk = count_at(s, "chunk", origin);
  if (arithmetic.chunk < 1) throw InputError(origin, "\"chunk\" must be 1 or more");
  arithmetic.stepped_rope = departs_at(s, "rope", "direct", "stepped", origin);
  arithmetic.truncates = departs_at(s, "accumulator", "nearest", "truncating", origin);
  arithmetic.cuts_results = departs_at(s, "rounding", "nearest", "truncating", origin);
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
  both.own_matmul_input = a.own_matmul_input || b.own_matmul_input;
  both.exact_weights = a.exact_weights && b.exact_weights;
  both.cache = b.cache ? b.cache : a.cache;
  both.role = a.role;
  both.chunk = std::max(a.chunk, b.chunk);
  both.stepped_rope = a.stepped_rope || b.stepped_rope;
  both.truncates = a.truncates || b.truncates;
  both.cuts_results = a.cuts_results || b.cuts_results;
  both.fast_tanh = a.fast_tanh || b.fast_tanh;
  both.fast_sincos = a.fast_sincos || b.fast_sincos;
  return both;
}

// The same for a declaration, or for a layer's part of one, with both its phases.
json checked_with_phases(const json& declared, const Schema* schema, const std::string& origin) {
  json whole = checked(declared, true, schema, origin);
  for (const std::string phase : {"prefill", "decode"})
    whole[phase] =
        checked(whole.value(phase, json::object()), false, schema, fmt::format("{}.{}", origin, phase));
  return whole;
}

// Calls use(first layer, last layer, their settings, the origin for messages).
template <class Use>
void for_each_run_of_layers(const json& whole, const Schema* schema, const std::string& origin, Use use) {
  const json layers = whole.value("layers", json::object());
  if (!layers.is_object())
    throw InputError(origin, "\"layers\" must be an object, with keys such as \"3\" or \"5-9\"");
  for (const auto& item : layers.items()) {
    const std::string_view key = item.key();
    const size_t dash = key.find('-');
    const auto first = whole_number(key.substr(0, dash));
    const auto last = dash == std::string_view::npos ? first : whole_number(key.substr(dash + 1));
    if (!first || !last || *first > *last)
      throw InputError(
          origin,
          fmt::format("\"layers\" has the key {}, not a number or a range such as \"5-9\"", quote(key)));
    if (schema && *last >= schema->layers())
      throw InputError(
          origin, fmt::format("\"layers\" names layer {}, but the model has {}", *last, schema->layers()));
    const std::string place = fmt::format("{}.layers.{}", origin, key);
    const json own = checked_with_phases(item.value(), schema, place);
    if (own.contains("layers")) throw InputError(place, "\"layers\" cannot be nested");
    use(*first, *last, own, place);
  }
}

// A layer's settings replace those of the whole at the same place. A stage's type replaces its quantiser too.
void merge_into(json& whole, const json& own) {
  if (own.contains("activations") && !whole.contains("stages")) whole.erase("kv_cache");
  if (own.contains("kv_cache") && !whole.contains("stages")) whole.erase("activations");
  for (const auto& item : own.items()) {
    if (item.value().is_object() && whole.contains(item.key()) && whole[item.key()].is_object()) {
      merge_into(whole[item.key()], item.value());
    } else {
      whole[item.key()] = item.value();
    }
  }
}

// A declaration whose keys have been checked.
struct Declaration {
  Declaration(json checked, const std::string& origin) : origin(origin), whole(std::move(checked)) {
    whole.erase("layers");
  }

  std::array<Arithmetic, 3> by_phase(const StageInfo& stage) const {
    const Arithmetic in_prefill = resolve(whole, whole.at("prefill"), stage, origin);
    Arithmetic in_decode = resolve(whole, whole.at("decode"), stage, origin);
    const Arithmetic in_unknown = either(in_prefill, in_decode);
    // Only a chunk of tokens puts a scan on tensor cores.
    if (stage.role == Role::scan && in_decode.matmul_input && in_decode.matmul_input->is_tensor_core_input())
      in_decode.matmul_input.reset();
    return {in_prefill, in_decode, in_unknown};
  }

  // The common stages, and then those that only the schema has.
  std::array<Arithmetics, 3> of_all(const Schema* schema) const {
    std::array<Arithmetics, 3> all;
    const auto add = [&](const StageInfo& stage) {
      const auto each = by_phase(stage);
      for (size_t i = 0; i < all.size(); ++i) {
        all[i].push_back(each[i]);
        if (!is_common(stage.id.stage)) all[i].others.push_back(stage.id.stage);
      }
    };
    for (const Stage stage : common_stages()) add(common_info(stage));
    std::set<Stage> seen;
    for (const StageInfo& stage : schema ? std::span(schema->all()) : std::span<const StageInfo>()) {
      if (!is_common(stage.id.stage) && seen.insert(stage.id.stage).second) add(stage);
    }
    return all;
  }

  const std::string& origin;
  json whole;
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

std::optional<Quantiser> Quantiser::parse(std::string_view text) {
  const auto named = [&](Rule rule, int bits, int block) {
    return Quantiser{std::string(text), rule, bits, block};
  };
  if (text == "fp8_e4m3" || text == "fp8_e5m2")
    return Quantiser{std::string(text), float8, text == "fp8_e4m3" ? 3 : 2, 0, {1.0}};
  if (text == "q8_0") return named(symmetric, 8, 32);
  if (text == "q4_0" || text == "q5_0") return named(signed_max, text[1] - '0', 32);
  if (text == "q4_1" || text == "q5_1") return named(min_max, text[1] - '0', 32);
  if (text == "iq4_nl") return named(table, 4, 32);
  const size_t colon = text.find(':');
  const int block = colon == std::string_view::npos ? 0 : whole_number(text.substr(colon + 1)).value_or(0);
  if (block == 0) return std::nullopt;
  if (text.starts_with("int8:")) return named(symmetric, 8, block);
  const int bits = text.starts_with("affine") ? whole_number(text.substr(6, colon - 6)).value_or(0) : 0;
  return bits >= 2 && bits <= 8 ? std::optional(named(affine, bits, block)) : std::nullopt;
}

Precision Precision::parse(const json& declared, const std::string& origin) {
  const json whole = checked_with_phases(declared, nullptr, origin);
  const Declaration declaration(whole, origin);
  Precision precision;
  precision.text_ = declared.dump();
  precision.origin_ = origin;
  precision.activations_ = type_at(whole, "activations", origin);
  precision.phases_ = declaration.of_all(nullptr);
  for_each_run_of_layers(whole, nullptr, origin, [&](int, int, const json& own, const std::string& place) {
    json merged = declaration.whole;
    merge_into(merged, own);
    Declaration(merged, place).of_all(nullptr);
  });
  return precision;
}

Arithmetics Precision::in(Phase phase, const Schema& schema) const {
  const Declaration declaration(checked_with_phases(json::parse(text_), &schema, origin_), origin_);
  return declaration.of_all(&schema)[static_cast<size_t>(phase)];
}

std::map<int, std::array<Arithmetics, 3>> Precision::by_layer(const Schema& schema) const {
  const json whole = checked_with_phases(json::parse(text_), &schema, origin_);
  std::map<int, std::array<Arithmetics, 3>> all;
  for_each_run_of_layers(
      whole, &schema, origin_, [&](int first, int last, const json& own, const std::string& place) {
        json merged = Declaration(whole, origin_).whole;
        merge_into(merged, own);
        const auto phases = Declaration(merged, place).of_all(&schema);
        for (int layer = first; layer <= last; ++layer) {
          if (!all.emplace(layer, phases).second)
            throw InputError(origin_, fmt::format("\"layers\" names layer {} twice", layer));
        }
      });
  return all;
}

std::string Precision::summary() const {
  const std::string prefill = types_in(in(Phase::prefill)), decode = types_in(in(Phase::decode));
  std::string text = prefill == decode ? prefill : fmt::format("{} prefill and {} decode", prefill, decode);
  std::set<std::string> caches;
  for (const Arithmetic& each : in(Phase::unknown)) {
    if (each.cache) caches.insert(each.cache->name);
  }
  return caches.empty() ? text : fmt::format("{} with {} caches", text, fmt::join(caches, " and "));
}

Precision Precision::of(DType activations) {
  return parse({{"activations", info(activations).name}}, "precision");
}

}  // namespace firstdiff
