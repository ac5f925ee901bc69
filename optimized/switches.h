// The engine's options. Each turns off one kind of optimisation, so that a wrong result can be bisected.
#pragma once

#include <map>
#include <string>

namespace firstdiff::gpu {

struct Switches {
  bool graphs = true;  // off: each decode step launches its kernels one by one
  bool tuned = true;   // off: every size takes the general kernels
};

// From `graphs=on|off` and `tuned=on|off`. Throws InputError for any other key or value.
Switches parse_switches(const std::map<std::string, std::string>& options);

}  // namespace firstdiff::gpu
