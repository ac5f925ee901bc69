#include "optimized/switches.h"

#include "core/error.h"
#include "core/text.h"

namespace firstdiff::gpu {

Switches parse_switches(const std::map<std::string, std::string>& options) {
  Switches switches;
  for (const auto& [key, value] : options) {
    if (key != "graphs" && key != "tuned") {
      throw InputError("the CUDA engine has no option " + quote(key) + "; it has graphs and tuned");
    }
    if (value != "on" && value != "off") {
      throw InputError("the CUDA engine's option " + key + " is on or off, not " + quote(value));
    }
    (key == "graphs" ? switches.graphs : switches.tuned) = value == "on";
  }
  return switches;
}

}  // namespace firstdiff::gpu
