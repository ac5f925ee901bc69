#pragma once

#include <string>
#include <vector>

namespace firstdiff::bench {

struct Cost {
  double seconds = 0;
  double cpu_seconds = 0;  // of all its threads and children, with the system's
  double peak_gb = 0;      // resident in the process and its children, not counting mapped files
};

// Runs a command, and samples its memory every 10 ms. Throws unless it exits with `exit_status`. Its standard
// output goes to the file `output`.
Cost run_measured(const std::vector<std::string>& command, int exit_status = 0,
                  const std::string& output = "/dev/null");

}  // namespace firstdiff::bench
