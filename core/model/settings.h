// Typed access to config.json or the keys of a GGUF file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace firstdiff::loader {

// A setting that is implemented only at the value that changes nothing.
struct Fixed {
  std::string_view key;
  std::string_view value;    // as JSON; "null" where the key must be absent
  std::string_view feature;  // what any other value asks for
  std::string_view synonym;  // a second value that changes nothing, if there is one
};

// A null value counts as absent. A getter with no fallback needs its key. Every failure is an InputError
// that names the file and the key. Copies share the record of which keys were asked for.
class Settings {
 public:
  Settings(std::filesystem::path file, std::shared_ptr<const nlohmann::json> object);

  Settings object(std::string_view key) const;          // a nested object; empty if absent
  Settings with_prefix(std::string_view prefix) const;  // the keys that start with it, without it
  // The members of this JSON object stand in for keys that are absent.
  Settings with_defaults(std::string_view defaults) const;

  bool has(std::string_view key) const;
  bool is_null(std::string_view key) const;  // spelt out as null
  bool is_list(std::string_view key) const;
  bool is_object(std::string_view key) const;
  bool states(std::string_view key) const;  // the file itself has it, and not only the defaults
  // These two let a null override the default, as Python does.
  bool is_set(std::string_view key) const { return has(key) && !is_null(key); }
  bool is_on(std::string_view key) const { return is_set(key) && flag(key, false); }
  // For a setting with two spellings: the first if it is there, or else the second.
  std::string_view either(std::string_view key, std::string_view other) const {
    return has(key) ? key : other;
  }
  // The first of these spellings that the file has, even as null; or else the last, which may have a default.
  std::string_view stated_of(std::initializer_list<std::string_view> keys) const;
  void ignore(std::initializer_list<std::string_view> keys) const;  // counts them as read
  bool is_read(std::string_view key) const { return read_->contains(prefix_ + std::string(key)); }
  std::vector<std::string> unread_keys() const;

  int integer(std::string_view key, int least, int most, std::optional<int> fallback = {}) const;
  int size(std::string_view key, std::optional<int> fallback = {}) const;  // from 1 to limits::kSize
  int taps(std::string_view key, std::optional<int> fallback = {}) const;  // of a convolution; 1 is refused
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  double number(std::string_view key, std::optional<double> fallback = {}) const;  // finite
  bool flag(std::string_view key, bool fallback) const;
  bool holds(std::string_view key, std::string_view value) const;  // which is written as JSON
  std::string text(std::string_view key, std::optional<std::string_view> fallback = {}) const;
  std::vector<std::string> texts(std::string_view key) const;
  std::vector<int> integers(std::string_view key, int least, int most) const;
  std::vector<double> numbers(std::string_view key) const;  // which may be Infinity
  // A list of one count for each layer, or one count for them all.
  std::vector<int> per_layer(std::string_view key, size_t layers) const;
  // The same for flags, which may be written as 0 and 1.
  std::vector<bool> flags_per_layer(std::string_view key, size_t layers) const;
  // A size, or a list that gives every layer the same one.
  int uniform_size(std::string_view key, std::optional<int> fallback = {}) const;

  void require(const Fixed& fixed) const;
  void require_multiple(std::string_view key, int value, std::string_view divisor_key, int divisor) const;
  // Throws UnsupportedModel: "KEY = VALUE is not supported (FEATURE)"
  [[noreturn]] void refuse(std::string_view key, std::string_view feature) const;
  // Throws UnsupportedModel: "KEY CAUSE"
  [[noreturn]] void unsupported(std::string_view key, std::string_view cause) const;
  // For a malformed setting, throws a plain InputError: "KEY CAUSE"
  [[noreturn]] void fail(std::string_view key, std::string_view cause) const;

 private:
  std::string message(std::string_view key, std::string_view cause) const;
  const nlohmann::json* find(std::string_view key) const;
  const nlohmann::json& at(std::string_view key) const;
  int to_integer(std::string_view key, const nlohmann::json& value, int least, int most) const;
  [[noreturn]] void expected(std::string_view key, std::string_view kind) const;

  std::filesystem::path file_;
  std::shared_ptr<const nlohmann::json> object_;
  std::shared_ptr<const nlohmann::json> defaults_;  // may be null
  std::string parents_;                             // "text_config.", for messages
  std::string prefix_;                              // "llama.", part of every key
  std::shared_ptr<std::set<std::string>> read_;
};

}  // namespace firstdiff::loader
