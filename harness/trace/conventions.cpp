#include "harness/trace/conventions.h"

#include <nlohmann/json.hpp>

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
      {Convention::rope_frequencies_bf16, "rope-frequencies-bf16", "RoPE's frequencies are rounded to bf16"},
      {Convention::rope_frequencies_f16, "rope-frequencies-f16", "RoPE's frequencies are rounded to f16"},
      {Convention::mamba_norm_whole, "mamba-norm-whole",
       "Mamba-2's gated norm takes all channels together, as transformers does; the default for a Hugging "
       "Face folder"},
      {Convention::mamba_norm_per_group, "mamba-norm-per-group",
       "Mamba-2's gated norm takes each group's channels alone, as llama.cpp does; the default for GGUF"},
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
