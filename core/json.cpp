#include "core/json.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/formats/mapped_file.h"
#include "core/suggest.h"
#include "core/text.h"

namespace firstdiff {
namespace {

using nlohmann::json;

// A first pass that builds nothing, so that a text past the limits is refused before it costs memory.
class Validator : public json::json_sax_t {
 public:
  const std::string& problem() const { return problem_; }

  bool null() override { return count(); }
  bool boolean(bool) override { return count(); }
  bool number_integer(json::number_integer_t) override { return count(); }
  bool number_unsigned(json::number_unsigned_t) override { return count(); }
  bool number_float(json::number_float_t, const std::string&) override { return count(); }
  bool string(std::string&) override { return count(); }
  bool binary(json::binary_t&) override { return count(); }
  bool key(std::string&) override { return true; }
  bool start_object(size_t) override { return open(); }
  bool start_array(size_t) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool parse_error(size_t, const std::string&, const json::exception& error) override {
    const std::string_view what = error.what();  // "[json.exception.parse_error.101] parse error at line..."
    problem_ = "not valid JSON: " + printable(what.substr(what.find(' ') + 1));
    return false;
  }

 private:
  bool count() {
    if (++values_ > limits::kValues) problem_ = fmt::format("JSON has more than {} values", limits::kValues);
    return problem_.empty();
  }
  bool open() {
    if (++depth_ > limits::kJsonDepth) {
      problem_ = fmt::format("JSON is nested more than {} deep", limits::kJsonDepth);
    }
    return count();
  }
  bool close() {
    --depth_;
    return true;
  }

  size_t values_ = 0, depth_ = 0;
  std::string problem_;
};

}  // namespace

json parse_json(std::string_view text, const std::string& origin) {
  if (text.size() > limits::kJsonBytes) {
    throw InputError(origin, fmt::format("JSON is longer than {} bytes", limits::kJsonBytes));
  }
  constexpr bool kStrict = true, kThrow = true, kComments = true;
  Validator validator;
  if (!json::sax_parse(text.begin(), text.end(), &validator, json::input_format_t::json, kStrict,
                       kComments)) {
    throw InputError(origin, validator.problem());
  }
  return json::parse(text.begin(), text.end(), nullptr, kThrow, kComments);
}

json read_json_file(const std::filesystem::path& path) { return parse_json(MappedFile(path).text(), path); }

void require_keys(const json& value, const std::vector<std::string>& known, const std::string& origin) {
  if (!value.is_object())
    throw InputError(origin, fmt::format("expected an object, not {}", value.type_name()));
  for (const auto& item : value.items()) {
    if (std::ranges::find(known, item.key()) == known.end()) {
      throw InputError(origin, "unknown key " + quote(item.key()) + suggest(item.key(), known));
    }
  }
}

}  // namespace firstdiff
