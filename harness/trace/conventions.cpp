#include "harness/trace/conventions.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/suggest.h"
#include "core/text.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {

size_t find_convention(std::span<const Convention> known, const std::string& name,
                       const std::string& origin) {
  std::vector<std::string> names;
  for (const Convention& convention : known) {
    if (convention.name == name) return names.size();
    names.push_back(convention.name);
  }
  throw InputError(origin, "unknown convention " + quote(name) + suggest(name, names));
}

std::vector<std::string> combine_conventions(std::span<const Convention> known,
                                             const std::vector<std::string>& user,
                                             const std::vector<std::string>& engine,
                                             const std::string& engine_origin) {
  std::set<std::string> names;
  for (const auto& [list, origin] :
       {std::pair(&engine, engine_origin), std::pair(&user, std::string("--convention"))}) {
    for (const std::string& name : *list) {
      const std::string& opposite = known[find_convention(known, name, origin)].opposite;
      if (std::ranges::count(*list, opposite) > 0)
        throw InputError(origin, fmt::format("{} and {} cannot both hold", name, opposite));
      names.erase(opposite);
      names.insert(name);
    }
  }
  return {names.begin(), names.end()};
}

std::vector<std::string> conventions_at(const nlohmann::json& object, const std::string& origin) {
  std::vector<std::string> names;
  if (!object.contains("conventions")) return names;
  for (const auto& name : list_at(object, "conventions", origin)) {
    if (!name.is_string()) throw InputError(origin, "\"conventions\" must be a list of names");
    names.push_back(name);
  }
  return names;
}

}  // namespace firstdiff
