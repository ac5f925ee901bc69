#include "core/model/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/text.h"

namespace firstdiff::loader {
namespace {

using nlohmann::json;

std::string show(const json& value) {
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());  // JSON has no NaN
  return printable(value.dump(-1, ' ', false, json::error_handler_t::replace), 80);
}

}  // namespace

Settings::Settings(std::filesystem::path file, std::shared_ptr<const json> object)
    : file_(std::move(file)), object_(std::move(object)), read_(std::make_shared<std::set<std::string>>()) {
  if (!object_->is_object()) throw InputError(file_, "expected a JSON object, not " + show(*object_));
}

Settings Settings::object(std::string_view key) const {
  const json* value = find(key);
  if (value && !value->is_object()) expected(key, "an object");
  Settings nested(file_, value ? std::shared_ptr<const json>(object_, value)
                               : std::make_shared<const json>(json::object()));
  nested.parents_ = fmt::format("{}{}{}.", parents_, prefix_, key);
  return nested;
}

Settings Settings::with_prefix(std::string_view prefix) const {
  Settings narrowed = *this;
  narrowed.prefix_ += prefix;
  return narrowed;
}

Settings Settings::with_defaults(std::string_view defaults) const {
  Settings completed = *this;
  completed.defaults_ = std::make_shared<const json>(json::parse(defaults));
  return completed;
}

bool Settings::has(std::string_view key) const { return find(key) != nullptr; }

bool Settings::is_null(std::string_view key) const {
  const auto found = object_->find(prefix_ + std::string(key));
  return found != object_->end() && found->is_null();
}

bool Settings::is_list(std::string_view key) const { return has(key) && at(key).is_array(); }

bool Settings::is_object(std::string_view key) const { return has(key) && at(key).is_object(); }

bool Settings::states(std::string_view key) const {
  return has(key) && object_->contains(prefix_ + std::string(key)) && !is_null(key);
}

std::string_view Settings::stated_of(std::initializer_list<std::string_view> keys) const {
  ignore(keys);
  return *std::find_if(keys.begin(), keys.end() - 1,
                       [&](std::string_view key) { return states(key) || is_null(key); });
}

void Settings::ignore(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) find(key);
}

std::vector<std::string> Settings::unread_keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : object_->get_ref<const json::object_t&>()) {
    if (key.starts_with(prefix_) && !value.is_null() && !read_->contains(key)) {
      keys.push_back(key.substr(prefix_.size()));
    }
  }
  return keys;
}

int Settings::integer(std::string_view key, int least, int most, std::optional<int> fallback) const {
  return fallback && !has(key) ? *fallback : to_integer(key, at(key), least, most);
}

int Settings::size(std::string_view key, std::optional<int> fallback) const {
  return integer(key, 1, limits::kSize, fallback);
}

int Settings::taps(std::string_view key, std::optional<int> fallback) const {
  if (holds(key, "1"))
    unsupported(key, fmt::format("must be a whole number from 2 to {}, not 1", limits::kSize));
  return integer(key, 2, limits::kSize, fallback);
}

double Settings::positive(std::string_view key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const json& value = at(key);
  const double number = value.is_number() ? value.get<double>() : 0;
  if (!std::isnormal(number) || number < 0) expected(key, "a positive number");
  return number;
}

double Settings::number(std::string_view key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  if (!at(key).is_number() || !std::isfinite(at(key).get<double>())) expected(key, "a number");
  return at(key).get<double>();
}

bool Settings::flag(std::string_view key, bool fallback) const {
  const json* value = find(key);
  if (value && !value->is_boolean()) expected(key, "true or false");
  return value ? value->get<bool>() : fallback;
}

bool Settings::holds(std::string_view key, std::string_view value) const {
  return has(key) && at(key) == json::parse(value);
}

std::string Settings::text(std::string_view key, std::optional<std::string_view> fallback) const {
  if (fallback && !has(key)) return std::string(*fallback);
  if (!at(key).is_string()) expected(key, "a string");
  return at(key).get<std::string>();
}

std::vector<std::string> Settings::texts(std::string_view key) const {
  if (!at(key).is_array()) expected(key, "a list of strings");
  std::vector<std::string> texts;
  for (const json& item : at(key)) {
    if (!item.is_string()) expected(key, "a list of strings");
    texts.push_back(item.get<std::string>());
  }
  return texts;
}

std::vector<int> Settings::integers(std::string_view key, int least, int most) const {
  if (!at(key).is_array()) expected(key, "a list of whole numbers");
  std::vector<int> numbers;
  for (const json& item : at(key)) numbers.push_back(to_integer(key, item, least, most));
  return numbers;
}

std::vector<double> Settings::numbers(std::string_view key) const {
  if (!at(key).is_array()) expected(key, "a list of numbers");
  const json infinity =
      json::parse(R"({"__float__": "Infinity"})");  // as transformers and parse_json write it
  std::vector<double> numbers;
  for (const json& item : at(key)) {
    if (!item.is_number() && item != infinity) expected(key, "a list of numbers");
    numbers.push_back(item.is_number() ? item.get<double>() : HUGE_VAL);
  }
  return numbers;
}

std::vector<int> Settings::per_layer(std::string_view key, size_t layers) const {
  std::vector<int> counts = at(key).is_array() ? integers(key, 0, limits::kSize)
                                               : std::vector(layers, integer(key, 0, limits::kSize));
  if (counts.size() != layers)
    fail(key, fmt::format("has {} entries, but there are {} layers", counts.size(), layers));
  return counts;
}

std::vector<bool> Settings::flags_per_layer(std::string_view key, size_t layers) const {
  std::vector<bool> flags;
  for (const json& item : at(key))  // a value that is no list is its own only item
    flags.push_back(item.is_boolean() ? item.get<bool>() : to_integer(key, item, 0, 1) == 1);
  if (!at(key).is_array() && flags.size() == 1) flags.resize(layers, flags[0]);
  if (flags.size() != layers)
    fail(key, fmt::format("has {} entries, but there are {} layers", flags.size(), layers));
  return flags;
}

int Settings::uniform_size(std::string_view key, std::optional<int> fallback) const {
  const json* list = find(key);
  if (!list || !list->is_array() || list->empty()) return size(key, fallback);
  for (const json& item : *list) {
    if (item != list->front()) refuse(key, "sizes that differ between layers");
  }
  return to_integer(key, list->front(), 1, limits::kSize);
}

void Settings::require(const Fixed& fixed) const {
  if (!has(fixed.key) || holds(fixed.key, fixed.value)) return;
  if (fixed.synonym.empty() || !holds(fixed.key, fixed.synonym)) refuse(fixed.key, fixed.feature);
}

void Settings::require_multiple(std::string_view key, int value, std::string_view divisor_key,
                                int divisor) const {
  if (value % divisor == 0) return;
  fail(key, fmt::format("({}) must be a multiple of {} ({})", value, divisor_key, divisor));
}

void Settings::refuse(std::string_view key, std::string_view feature) const {
  unsupported(key, fmt::format("= {} is not supported ({})", show(at(key)), feature));
}

void Settings::unsupported(std::string_view key, std::string_view cause) const {
  throw UnsupportedModel(file_, message(key, cause));
}

void Settings::fail(std::string_view key, std::string_view cause) const {
  throw InputError(file_, message(key, cause));
}

std::string Settings::message(std::string_view key, std::string_view cause) const {
  return fmt::format("{}{}{} {}", parents_, prefix_, printable(key), cause);
}

const json* Settings::find(std::string_view key) const {
  const std::string& name = *read_->insert(prefix_ + std::string(key)).first;
  if (const auto found = object_->find(name); found != object_->end() && !found->is_null()) return &*found;
  return defaults_ && defaults_->contains(name) ? &defaults_->at(name) : nullptr;
}

const json& Settings::at(std::string_view key) const {
  const json* value = find(key);
  if (!value) fail(key, "is missing");
  return *value;
}

int Settings::to_integer(std::string_view key, const json& value, int least, int most) const {
  if (!value.is_number_integer() || value.get<double>() < least || value.get<double>() > most) {
    expected(key, fmt::format("a whole number from {} to {}", least, most));
  }
  return value.get<int>();
}

void Settings::expected(std::string_view key, std::string_view kind) const {
  fail(key, fmt::format("must be {}, not {}", kind, show(at(key))));
}

}  // namespace firstdiff::loader
