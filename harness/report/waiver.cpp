#include "harness/report/waiver.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/suggest.h"
#include "core/text.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

// One of the enumerators up to `last`, by name.
template <class Enum>
Enum named(const nlohmann::json& item, const std::string& key, Enum last, const std::string& origin) {
  const std::string name = text_at(item, key, origin);
  std::vector<std::string> names;
  for (int i = 0; i <= static_cast<int>(last); ++i) {
    names.emplace_back(name_of(static_cast<Enum>(i)));
    if (names.back() == name) return static_cast<Enum>(i);
  }
  throw InputError(
      origin, fmt::format("{} is not a {} that can be waived{}", quote(name), key, suggest(name, names)));
}

Waiver parse_waiver(const nlohmann::json& item, const std::string& origin) {
  require_keys(item, {"layer", "stage", "cause", "reason"}, origin);
  Waiver waiver{.reason = text_at(item, "reason", origin)};
  if (waiver.reason.find_first_not_of(" \t\r\n") == std::string::npos)
    throw InputError(origin, "the reason is empty");
  if (item.size() == 1) throw InputError(origin, "it needs a layer, a stage or a cause");
  if (item.contains("layer")) waiver.layer = count_at(item, "layer", origin);
  if (item.contains("stage")) waiver.stage = named(item, "stage", Stage::output, origin);
  if (item.contains("cause")) waiver.cause = named(item, "cause", Cause::unexplained, origin);
  if (waiver.cause == Cause::nondeterministic)
    throw InputError(origin, "nondeterministic cannot be waived; leave out the scenarios that repeat");
  return waiver;
}

}  // namespace

std::string Waiver::describe() const {
  std::vector<std::string> parts;
  if (layer) parts.push_back(fmt::format("layer {}", *layer));
  if (stage) parts.emplace_back(name_of(*stage));
  if (cause) parts.emplace_back(name_of(*cause));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::vector<Waiver> parse_waivers(const nlohmann::json& json, const std::string& origin) {
  require_keys(json, {"waivers"}, origin);
  std::vector<Waiver> waivers;
  for (const auto& item : list_at(json, "waivers", origin))
    waivers.push_back(parse_waiver(item, fmt::format("{}: waiver {}", origin, waivers.size())));
  return waivers;
}

std::vector<Waiver> read_waivers(const std::filesystem::path& path) {
  return parse_waivers(read_json_file(path), path);
}

}  // namespace firstdiff
