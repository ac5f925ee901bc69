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
  std::optional<double> max_error;  // relative L2
  std::string origin;               // for errors: the file, and the waiver's number in it

  // max_error, or its default. There is none for a cause that is one formula, and so settles the error's
  // size.
  std::optional<double> bound() const;
  bool covers(TensorId id) const { return (!layer || layer == id.layer) && (!stage || stage == id.stage); }
  std::string describe() const;  // "layer 0, scan, norm_eps"
};

// What one waiver has let pass.
struct Waived {
  int count = 0;
  double largest_error = 0;  // relative L2

  Waived& operator+=(const Waived& more);
};

struct WaivedTensor {
  int moment = 0;
  TensorId id;
  int waiver = 0;
  double error = 0;  // relative L2
};

// By waiver. A tensor that was judged in several pieces counts once.
std::vector<Waived> tally_waived(const std::vector<WaivedTensor>& tensors, size_t waivers);

// From {"waivers": [...]}. Both throw InputError.
std::vector<Waiver> parse_waivers(const nlohmann::json& json, const std::string& origin);
std::vector<Waiver> read_waivers(const std::filesystem::path& path);

}  // namespace firstdiff
