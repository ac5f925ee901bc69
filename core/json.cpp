#include "core/json.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/platform/mapped_file.h"
#include "core/suggest.h"
#include "core/text.h"

namespace firstdiff {
namespace {

using nlohmann::json;

constexpr size_t kJsonEntries = 150'000;  // keys in an object, or objects and lists in a list
constexpr size_t kJsonStringBytes = 16 << 20;
constexpr size_t kJsonBlanks = 1 << 20;  // in a row

// Windows tools write UTF-16. What is not ASCII belongs in a string, where an escape can stand for it.
std::string without_utf16(std::string_view text) {
  const bool little = text.starts_with("\xff\xfe");
  if (!little && !text.starts_with("\xfe\xff")) return std::string(text);
  std::string out;
  for (size_t at = 2; at + 1 < text.size() && out.size() <= limits::kJsonBytes; at += 2) {
    const unsigned unit =
        static_cast<uint8_t>(text[at + little]) << 8 | static_cast<uint8_t>(text[at + !little]);
    out += unit < 0x80 ? std::string(1, static_cast<char>(unit)) : fmt::format("\\u{:04x}", unit);
  }
  return out;
}

// One past the string that starts at `at`.
size_t string_end(std::string_view text, size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
  return at + 1;
}

// One past the comment that starts at `at`; or `at`, if no whole comment does.
size_t comment_end(std::string_view text, size_t at) {
  const std::string_view rest = text.substr(at);
  if (rest.starts_with('#') || rest.starts_with("//"))
    return std::min(text.find_first_of("\r\n", at), text.size());
  const size_t close = rest.starts_with("/*") ? text.find("*/", at + 2) : std::string_view::npos;
  return close == std::string_view::npos ? at : close + 2;
}

// Applies the limits to a text, one character outside its strings at a time, before any value has cost
// memory.
class JsonMeter {
 public:
  explicit JsonMeter(const std::string& origin) : origin_(origin) {}

  // The parser holds on to all that follows its last string or number, and quotes it in an error.
  void blank(size_t bytes) {
    require((blanks_ += bytes) <= kJsonBlanks, "has more than {} bytes of spaces and comments in a row",
            kJsonBlanks);
  }

  void string(size_t bytes) const {
    require(bytes <= kJsonStringBytes, "has a string of more than {} bytes", kJsonStringBytes);
  }

  void mark(char c) {
    if (c == '"' || (c >= '0' && c <= '9')) blanks_ = 0;
    const bool opens = c == '[' || c == '{';
    if (opens || c == ',') require(++values_ <= limits::kValues, "has more than {} values", limits::kValues);
    if (!open_.empty() && (open_.back().object ? c == ':' : opens)) {
      require(++open_.back().entries <= kJsonEntries,
              "has more than {} keys in an object, or objects in a list", kJsonEntries);
    }
    if (opens) open_.push_back({c == '{'});
    if ((c == ']' || c == '}') && !open_.empty()) open_.pop_back();
    require(open_.size() <= limits::kJsonDepth, "is nested more than {} deep", limits::kJsonDepth);
  }

 private:
  struct Level {
    bool object = false;
    size_t entries = 0;
  };

  void require(bool within, const char* excess, size_t limit) const {
    if (!within) throw InputError(origin_, "JSON " + fmt::format(fmt::runtime(excess), limit));
  }

  const std::string& origin_;
  size_t values_ = 1, blanks_ = 0;
  std::vector<Level> open_;
};

// Python writes these words for the numbers that JSON lacks. Empty if `text` starts with none of them.
std::string_view non_finite_word(std::string_view text) {
  for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
    if (text.starts_with(word)) return word;
  }
  return {};
}

// Blanks comments and trailing commas, so that the parser's lines and columns stay true. Returns where the
// values that are not finite begin.
std::vector<size_t> make_strict(std::string& text, const std::string& origin) {
  JsonMeter meter(origin);
  std::vector<size_t> non_finite;
  size_t comma = 0;  // 0 unless the last mark is a comma that follows a value
  char last = ',';
  for (size_t at = 0; at < text.size();) {
    const char c = text[at];
    if (c == '#' || c == '/') {
      const size_t end = comment_end(text, at);
      if (end == at) break;  // the parser stops here too
      meter.blank(end - at);
      for (; at < end; ++at) text[at] = text[at] == '\n' ? '\n' : ' ';
    } else if (c == ' ' || c == '\n' || c == '\r' || c == '\t') {
      meter.blank(1);
      ++at;
    } else {
      meter.mark(c);
      if ((c == ']' || c == '}') && comma > 0) text[comma] = ' ';
      comma = c == ',' && last != ',' && last != '[' && last != '{' ? at : 0;
      if ((last == ':' || last == ',' || last == '[') &&
          !non_finite_word(std::string_view(text).substr(at)).empty())
        non_finite.push_back(at);
      last = c;
      const size_t end = c == '"' ? string_end(text, at) : at + 1;
      meter.string(end - at);
      at = end;
    }
  }
  return non_finite;
}

// Spells each as transformers does in strict JSON, so that whatever needs a number refuses it by its key.
std::string with_tagged_words(std::string_view text, const std::vector<size_t>& places) {
  std::string tagged;
  size_t copied = 0;
  for (const size_t at : places) {
    const std::string_view word = non_finite_word(text.substr(at));
    tagged += fmt::format(R"({}{{"__float__":"{}"}})", text.substr(copied, at - copied), word);
    copied = at + word.size();
  }
  return tagged.append(text.substr(copied));
}

// The library's own builder keeps the last of two equal keys, which would drop a setting without a word.
class JsonBuilder : public json::json_sax_t {
 public:
  explicit JsonBuilder(const std::string& origin) : origin_(origin) {}

  json result;

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(json::number_integer_t value) override { return add(value); }
  bool number_unsigned(json::number_unsigned_t value) override { return add(value); }
  bool string(std::string& value) override { return add(value); }
  bool binary(json::binary_t&) override { return false; }
  bool start_object(size_t) override { return open(json::object()); }
  bool start_array(size_t) override { return open(json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  // 4.0 is as good a count as 4.
  bool number_float(json::number_float_t value, const std::string&) override {
    const bool whole = value >= 0 && value < 0x1p53 && value == std::floor(value);
    return whole ? add(static_cast<json::number_unsigned_t>(value)) : add(value);
  }

  bool key(std::string& name) override {
    open_.back().key = name;
    return true;
  }

  bool parse_error(size_t, const std::string&, const json::exception& error) override {
    const std::string_view what = error.what();  // "[json.exception.parse_error.101] parse error at line..."
    throw InputError(origin_, "not valid JSON: " + printable(what.substr(what.find(' ') + 1)));
  }

 private:
  struct Container {
    json value;
    std::string key;  // of the member that comes next
  };

  bool open(json container) {
    open_.push_back({std::move(container)});
    return true;
  }

  bool close() {
    json value = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(value));
  }

  bool add(json value) {
    if (open_.empty()) {
      result = std::move(value);
    } else if (Container& parent = open_.back(); parent.value.is_array()) {
      parent.value.push_back(std::move(value));
    } else if (const auto [member, fresh] = parent.value.get_ref<json::object_t&>().try_emplace(parent.key);
               fresh) {
      member->second = std::move(value);
    } else if (member->second != value) {
      throw InputError(origin_, "key " + quote(parent.key) + " is there twice, with different values");
    }
    return true;
  }

  const std::string& origin_;
  std::vector<Container> open_;
};

}  // namespace

json parse_json(std::string_view text, const std::string& origin) {
  std::string strict = text.size() > limits::kJsonBytes ? "" : without_utf16(text);
  if (std::max(text.size(), strict.size()) > limits::kJsonBytes) {
    throw InputError(origin, fmt::format("JSON is longer than {} bytes", limits::kJsonBytes));
  }
  if (const auto places = make_strict(strict, origin); !places.empty())
    strict = with_tagged_words(strict, places);
  JsonBuilder builder(origin);
  json::sax_parse(strict, &builder);
  return std::move(builder.result);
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
