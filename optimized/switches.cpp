#include "optimized/switches.h"

#include <cstdlib>
#include <sstream>

#include "core/error.h"
#include "core/text.h"

namespace firstdiff::gpu {

Switches parse_switches(const std::map<std::string, std::string>& options) {
  Switches switches;
  const std::map<std::string, bool*> named{
      {"graphs", &switches.graphs}, {"overlap", &switches.overlap}, {"tuned", &switches.tuned}};
  for (const auto& [key, value] : options) {
    if (!named.contains(key)) {
      throw InputError("the CUDA engine has no option " + quote(key) + "; it has graphs, overlap and tuned");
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
