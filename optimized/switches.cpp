#include "optimized/switches.h"

#include <cstdlib>
#include <sstream>

#include "core/error.h"
#include "core/text.h"

namespace firstdiff::gpu {
namespace {

CacheCoding::Kind parse_cache(const std::string& value) {
  for (const CacheCoding::Kind kind : {CacheCoding::q8_0, CacheCoding::e4m3}) {
    if (value == cache_name(kind)) return kind;
  }
  throw InputError("the CUDA engine's option kv_cache is q8_0 or fp8_e4m3, not " + quote(value));
}

}  // namespace

std::string_view cache_name(CacheCoding::Kind kind) {
  return kind == CacheCoding::q8_0 ? "q8_0" : kind == CacheCoding::e4m3 ? "fp8_e4m3" : "";
}

Switches parse_switches(const std::map<std::string, std::string>& options) {
  Switches switches;
  const std::map<std::string, bool*> named{
      {"graphs", &switches.graphs}, {"overlap", &switches.overlap}, {"tuned", &switches.tuned}};
  for (const auto& [key, value] : options) {
    if (key == "kv_cache") {
      switches.kv_cache = parse_cache(value);
      continue;
    }
    if (!named.contains(key)) {
      throw InputError("the CUDA engine has no option " + quote(key) +
                       "; it has kv_cache, graphs, overlap and tuned");
    }
    if (value != "on" && value != "off") {
      throw InputError("the CUDA engine's option " + key + " is on or off, not " + quote(value));
    }
    *named.at(key) = value == "on";
  }
  switches.overlap = switches.overlap && switches.tuned;
  return switches;
}

std::map<std::string, std::string> options_from_environment() {
  const char* text = std::getenv("FIRSTDIFF_SWITCHES");
  std::istringstream words(text ? text : "");
  std::map<std::string, std::string> options;
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    options[word.substr(0, equals)] = equals == std::string::npos ? "" : word.substr(equals + 1);
  }
  return options;
}

}  // namespace firstdiff::gpu
