// What an engine is asked to do.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "core/engine.h"

namespace firstdiff {

struct Scenario {
  // The steps may run again in a fresh engine, which must give the same bits.
  enum class Repeat { none, bitwise, taps_off };

  std::string name;
  std::vector<Op> steps;
  Repeat repeat = Repeat::none;
  std::string left_out = {};  // why a built-in one is skipped on this model, whatever the engine
};

struct Needs {
  uint32_t capabilities = 0;
  int rollback = 0;  // the largest count
  int sequences = 1;
  int context = 1;
  std::string left_out = {};  // the scenario's
};

// Throws InputError, naming only the step and the cause, if the scenario is impossible.
Needs needs_of(const Scenario& scenario, int vocab);
void require_possible(const Scenario& scenario, int vocab,
                      const std::string& origin);  // starts with `origin`

bool has_padding(const Scenario& scenario);

// Why an engine cannot run such a scenario; empty if it can.
std::string unmet(const Needs& needs, const EngineInfo& engine);

// From what a file at `path` would hold, which gives the scenario its name. It may yet be impossible.
Scenario parse_scenario(const nlohmann::json& json, const std::filesystem::path& path);
Scenario read_scenario(const std::filesystem::path& path, int vocab);
std::string to_json_text(const Scenario& scenario);  // one step a line

}  // namespace firstdiff
