// The arithmetic that an engine declares. docs/formats.md describes the JSON.
#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "core/stage.h"

namespace firstdiff {

// A piece of one token is decode. `unknown` is for tokens that the trace does not show being evaluated.
enum class Phase { prefill, decode, unknown };

struct MatmulInput {
  enum Kind { activations, tf32x3, floating, tf32, int8 };

  Kind kind = activations;
  DType type = DType::f32;  // floating
  int block = 32;           // int8: values that share one scale

  bool operator==(const MatmulInput&) const = default;
};

// How one stage is computed.
struct Arithmetic {
  DType type = DType::f32;  // of its values; for a state, the type that it is stored in
  DType accumulate = DType::f32;
  std::optional<DType> weights;        // what they are rounded to
  std::optional<DType> maybe_weights;  // what they may have been rounded to, in an unknown phase
  MatmulInput matmul_input;
  int chunk = 64;
  bool stepped_rope = false;  // each pair's angle is the previous pair's times θ^(-2/R)
  bool truncates = false;     // the sums of matrix products are cut towards zero, as tensor cores do
  bool fast_tanh = false;     // tanh, and the sigmoid through it, come from a GPU's tanh.approx
  bool fast_sincos = false;   // RoPE's sines and cosines come from sin.approx and cos.approx

  bool operator==(const Arithmetic&) const = default;
};

// Indexed by stage.
struct Arithmetics : std::array<Arithmetic, static_cast<size_t>(Stage::output) + 1> {
  const Arithmetic& of(Stage stage) const { return at(static_cast<size_t>(stage)); }
};

class Precision {
 public:
  // Throws InputError, starting with `origin`.
  static Precision parse(const nlohmann::json& declared, const std::string& origin);
  static Precision of(DType activations);

  const std::string& json_text() const { return text_; }
  DType activations() const { return activations_; }
  // The activations as they work out in both phases: "bf16", or "bf16 prefill and f32 decode".
  std::string summary() const;
  const Arithmetics& in(Phase phase) const { return phases_[static_cast<size_t>(phase)]; }

 private:
  std::string text_;
  DType activations_ = DType::f32;
  std::array<Arithmetics, 3> phases_;
};

}  // namespace firstdiff
