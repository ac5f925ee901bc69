#include "harness/trace/conventions.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/suggest.h"
#include "core/text.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {

const std::vector<Convention>& known_conventions() {
  static const std::vector<Convention> all{
      {Convention::l2_norm_floor, "l2-norm-floor",
       "the delta net divides q and k by max(‖x‖, ε), with the model's ε, not by √(Σx² + 1e-6)"},
      {Convention::rwkv6_decay_floor, "rwkv6-decay-floor", "RWKV6's log decay is never below -5"},
      {Convention::rope_frequencies_bf16, "rope-frequencies-bf16", "RoPE's frequencies are rounded to bf16",
       Convention::rope_frequencies_f16},
      {Convention::rope_frequencies_f16, "rope-frequencies-f16", "RoPE's frequencies are rounded to f16",
       Convention::rope_frequencies_bf16},
      {Convention::mamba_norm_whole, "mamba-norm-whole",
       "Mamba-2's gated norm takes all channels together, as transformers 5.17 does",
       Convention::mamba_norm_per_group},
      {Convention::mamba_norm_per_group, "mamba-norm-per-group",
       "Mamba-2's gated norm takes each group's channels alone, as llama.cpp and newer transformers do; the "
       "default",
       Convention::mamba_norm_whole},
      {Convention::rwkv7_decay_six_digits, "rwkv7-decay-six-digits",
       "RWKV-7's log decay has 0.606531 in place of e^(-1/2), as in llama.cpp"},
  };
  return all;
}

const Convention& convention_named(const std::string& name, const std::string& origin) {
  std::vector<std::string> names;
  for (const Convention& convention : known_conventions()) {
    if (convention.name == name) return convention;
    names.push_back(convention.name);
  }
  throw InputError(origin, "unknown convention " + quote(name) + suggest(name, names));
}

std::vector<std::string> combine_conventions(const std::vector<std::string>& user,
                                             const std::vector<std::string>& engine) {
  std::set<std::string> names;
  for (const auto& [list, origin] :
       {std::pair(&engine, "the engine's conventions"), std::pair(&user, "--convention")}) {
    for (const std::string& name : *list) {
      const auto opposite = std::ranges::find(
          known_conventions(), std::optional(convention_named(name, origin).kind), &Convention::opposite);
      if (opposite != known_conventions().end()) {
        if (std::ranges::count(*list, opposite->name) > 0)
          throw InputError(origin, name + " and " + opposite->name + " cannot both hold");
        names.erase(opposite->name);
      }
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
    names.push_back(convention_named(name, origin).name);
  }
  return names;
}

}  // namespace firstdiff
