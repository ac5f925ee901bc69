// A divergence that the user knows of and accepts, for a reason that every report repeats.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "core/stage.h"
#include "harness/trace/cause.h"

namespace firstdiff {

// What is left out matches anything.
struct Waiver {
  std::optional<int> layer;
  std::optional<Stage> stage;
  std::optional<Cause> cause;
  std::string reason;

  bool covers(TensorId id) const { return (!layer || layer == id.layer) && (!stage || stage == id.stage); }
  std::string describe() const;  // "layer 0, scan, norm_eps"
};

// From {"waivers": [...]}. Both throw InputError.
std::vector<Waiver> parse_waivers(const nlohmann::json& json, const std::string& origin);
std::vector<Waiver> read_waivers(const std::filesystem::path& path);

}  // namespace firstdiff
