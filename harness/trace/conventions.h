// A convention is a formula that an engine changes on purpose. Once declared, it is what the judge replays.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

namespace firstdiff {

struct Convention {
  enum Kind {
    l2_norm_floor,
    rwkv6_decay_floor,
    rope_frequencies_bf16,
    rope_frequencies_f16,
    mamba_norm_whole,
    mamba_norm_per_group,
    rwkv7_decay_six_digits
  };

  Kind kind;
  std::string name, summary;
  std::optional<Kind> opposite;  // that changes the same formula in another way
};

const std::vector<Convention>& known_conventions();

// The user's, and those of the engine's that they do not oppose, by name. Throws InputError for a list that
// holds two opposites.
std::vector<std::string> combine_conventions(const std::vector<std::string>& user,
                                             const std::vector<std::string>& engine);

// These throw InputError, starting with `origin`, for a name that is not known.
const Convention& convention_named(const std::string& name, const std::string& origin);
std::vector<std::string> conventions_at(const nlohmann::json& object,
                                        const std::string& origin);  // its optional "conventions"

}  // namespace firstdiff
