// The engine's options: the type of its caches, and switches that each turn off one kind of optimisation, so
// that a wrong result can be bisected.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "optimized/kernels/coding.h"

namespace firstdiff::gpu {

struct Switches {
  bool graphs = true;   // off: each decode step launches its kernels one by one
  bool overlap = true;  // off: no kernel starts before the one before it has ended
  bool tuned = true;    // off: every size takes the general kernels, and no launches overlap
  CacheCoding::Kind kv_cache = CacheCoding::none;
};

// As the option and the declared precision spell it.
std::string_view cache_name(CacheCoding::Kind kind);

// A switch is `on` or `off`, and kv_cache is `q8_0` or `fp8_e4m3`. Throws InputError for anything else.
Switches parse_switches(const std::map<std::string, std::string>& options);

// The options in FIRSTDIFF_SWITCHES, such as "graphs=off overlap=off". That is for the kernel tests and the
// benchmark, which have no --engine-option; the plugin does not read it.
std::map<std::string, std::string> options_from_environment();

}  // namespace firstdiff::gpu
