// Runs the program as a user would.
#pragma once

#include <sys/types.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "core/temp_dir.h"

namespace firstdiff::test {

using Words = std::vector<std::string>;

struct Outcome {
  int status = 0;  // 128 + the signal, if one ended it
  std::string out, err;
  mutable nlohmann::json parsed;

  const nlohmann::json& json() const;
  // "step 2, layer 1, output: term_dropped", or the verdict
  std::string first() const;
};

class Started {
 public:
  explicit Started(const Words& command);
  pid_t pid() const { return pid_; }
  Outcome wait() const;

 private:
  TempDir streams_;
  pid_t pid_ = 0;
};

std::string program();
Outcome firstdiff(Words arguments);

}  // namespace firstdiff::test
