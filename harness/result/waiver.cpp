#include "harness/result/waiver.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "core/suggest.h"
#include "core/text.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/trace.h"

namespace firstdiff {
namespace {

// A missing value is off by 1, and an unrelated one of the same size by 1.4. More than that is a value that
// has grown.
constexpr double kDefaultMaxError = 2;
// A factor can be anything, so unless its waiver says more, it is taken for a slight one.
constexpr double kDefaultMaxScaleError = 0.1;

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
  require_keys(item, {"layer", "stage", "cause", "reason", "max_error"}, origin);
  Waiver waiver{.reason = text_at(item, "reason", origin), .origin = origin};
  if (waiver.reason.find_first_not_of(" \t\r\n") == std::string::npos)
    throw InputError(origin, "the reason is empty");
  if (item.contains("layer")) waiver.layer = count_at(item, "layer", origin);
  if (item.contains("stage")) waiver.stage = stage_called(text_at(item, "stage", origin), nullptr, origin);
  if (item.contains("cause")) waiver.cause = named(item, "cause", Cause::unexplained, origin);
  if (!waiver.layer && !waiver.stage && !waiver.cause)
    throw InputError(origin, "it needs a layer, a stage or a cause");
  if (item.contains("max_error")) {
    const nlohmann::json& bound = item["max_error"];
    if (!bound.is_number() || !std::isfinite(bound.get<double>()) || bound <= 0)
      throw InputError(origin, fmt::format("\"max_error\" is {}, not a number above 0", bound.dump()));
    waiver.max_error = bound;
  }
  if (waiver.cause == Cause::nondeterministic)
    throw InputError(origin, "nondeterministic cannot be waived; leave out the scenarios that repeat");
  return waiver;
}

}  // namespace

std::optional<double> Waiver::bound() const {
  if (max_error) return max_error;
  if (cause == Cause::scale) return kDefaultMaxScaleError;
  return !cause || cause == Cause::unexplained ? std::optional(kDefaultMaxError) : std::nullopt;
}

Waived& Waived::operator+=(const Waived& more) {
  count += more.count;
  largest_error = std::fmax(largest_error, more.largest_error);
  return *this;
}

std::vector<Waived> tally_waived(const std::vector<WaivedTensor>& tensors, size_t waivers) {
  std::vector<Waived> all(waivers);
  std::set<std::pair<int, TensorId>> counted;
  for (const WaivedTensor& each : tensors)
    all.at(each.waiver) += {counted.emplace(each.moment, each.id).second ? 1 : 0, each.error};
  return all;
}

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
