// Reads JSON that people wrote, with errors that say where the problem is.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace firstdiff {

// Takes a byte-order mark, UTF-16, comments and trailing commas, but no key twice with different values.
// Throws InputError, which starts with `origin` or the path.
nlohmann::json parse_json(std::string_view text, const std::string& origin);
nlohmann::json read_json_file(const std::filesystem::path& path);

// Throws InputError, starting with `origin`, unless `value` is an object whose keys are all among `known`.
void require_keys(const nlohmann::json& value, const std::vector<std::string>& known,
                  const std::string& origin);

}  // namespace firstdiff
