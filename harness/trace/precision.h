// The arithmetic that an engine declares. docs/formats.md describes the JSON.
#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "core/number_format.h"
#include "core/schema.h"

namespace firstdiff {

// A piece of one token is decode. `unknown` is for tokens that the trace does not show being evaluated.
enum class Phase { prefill, decode, unknown };

// How one stage is computed.
struct Arithmetic {
  DType type = DType::f32;  // of its values; for a state, the type that it is stored in
  DType accumulate = DType::f32;
  std::optional<DType> weights;              // what they are rounded to
  std::optional<DType> maybe_weights;        // what they may have been rounded to, in an unknown phase
  std::optional<NumberFormat> matmul_input;  // what a product turns its input into
  int chunk = 64;
  bool stepped_rope = false;  // each pair's angle is the previous pair's times θ^(-2/R)
  bool truncates = false;     // the sums of matrix products are cut towards zero, as tensor cores do
  bool fast_tanh = false;     // tanh, and the sigmoid through it, come from a GPU's tanh.approx
  bool fast_sincos = false;   // RoPE's sines and cosines come from sin.approx and cos.approx
  Role role = Role::none;     // of the stage

  bool operator==(const Arithmetic&) const = default;
};

// One for each common stage, in their order, and then one for each of `others`.
struct Arithmetics : std::vector<Arithmetic> {
  std::vector<Stage> others;

  size_t index_of(Stage stage) const;
  const Arithmetic& of(Stage stage) const {
    return at(is_common(stage) ? static_cast<size_t>(stage) : index_of(stage));
  }
};

// The key of a declaration that gives a state's type, such as kv_cache; null for an activation.
const char* precision_key(const StageInfo& stage);

class Precision {
 public:
  // Throws InputError, starting with `origin`.
  static Precision parse(const nlohmann::json& declared, const std::string& origin);
  static Precision of(DType activations);

  const std::string& json_text() const { return text_; }
  DType activations() const { return activations_; }
  // The activations as they work out in both phases: "bf16", or "bf16 prefill and f32 decode".
  std::string summary() const;
  const Arithmetics& in(Phase phase) const {
    return phases_[static_cast<size_t>(phase)];
  }  // for the common stages
  // The same with a model's own. Throws InputError if the declaration names a stage that is neither.
  Arithmetics in(Phase phase, const Schema& schema) const;

 private:
  std::string text_, origin_;
  DType activations_ = DType::f32;
  std::array<Arithmetics, 3> phases_;
};

}  // namespace firstdiff
