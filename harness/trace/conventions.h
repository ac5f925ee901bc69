// The names of conventions, as engines and users declare them. What each means is up to the model's
// reference.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "core/schema.h"

namespace firstdiff {

// Its place among the known ones. Throws InputError, starting with `origin`, if it has none.
size_t find_convention(std::span<const Convention> known, const std::string& name, const std::string& origin);

// The user's, and those of the engine's that they do not oppose, by name. Throws InputError for a name that
// is not known, or a list that holds two opposites. `engine_origin` is where the engine's come from.
std::vector<std::string> combine_conventions(std::span<const Convention> known,
                                             const std::vector<std::string>& user,
                                             const std::vector<std::string>& engine,
                                             const std::string& engine_origin);

// An object's optional "conventions". Throws InputError, starting with `origin`.
std::vector<std::string> conventions_at(const nlohmann::json& object, const std::string& origin);

}  // namespace firstdiff
