// The arithmetic that an engine declares. docs/formats.md describes the JSON.
#pragma once

#include <array>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "core/number_format.h"
#include "core/schema.h"

namespace firstdiff {

// A piece of one token is decode. `unknown` is for tokens that the trace does not show being evaluated.
enum class Phase { prefill, decode, unknown };

// How an engine turns values into a few bits each as it runs. judge/quantiser.h has the arithmetic.
struct Quantiser {
  enum Rule {
    float8,      // e4m3 or e5m2, by `bits` of fraction
    symmetric,   // q8_0, int8: the largest magnitude is the last level on either side
    signed_max,  // q4_0, q5_0: the value of largest magnitude is the lowest level
    min_max,     // q4_1, q5_1
    affine,      // MLX's: as min_max, but the step is adjusted so that zero is a level
    table,       // iq4_nl
  };

  std::string name;  // as it is declared
  Rule rule = float8;
  int bits = 3;
  int block = 0;  // channels that share a scale; for 8-bit floats, 0 until a head's size is known
  // Of 8-bit floats: one, or one for each block. With none, each block's largest magnitude sets its own.
  std::vector<double> scales;
  bool scale_declared = false;  // so the checkpoint's is not used
  int rotation = 0;             // runs of so many channels first go through a Walsh-Hadamard transform
  bool fresh_exact = false;     // a step attends to its own rows as they were before

  static std::optional<Quantiser> parse(std::string_view text);
  bool operator==(const Quantiser&) const = default;
};

// How one stage is computed.
struct Arithmetic {
  DType type = DType::f32;  // of its values; for a state, the type that it is stored in
  DType accumulate = DType::f32;
  std::optional<DType> weights;              // what they are rounded to
  std::optional<DType> maybe_weights;        // what they may have been rounded to, in an unknown phase
  std::optional<NumberFormat> matmul_input;  // what a product turns its input into
  bool own_matmul_input = false;             // it is declared for this stage by name
  bool exact_weights = false;                // quantised ones are declared to be used as they are stored
  std::optional<Quantiser> cache;
  int chunk = 64;
  bool stepped_rope = false;  // each pair's angle is the previous pair's times θ^(-2/R)
  bool truncates = false;     // the sums of matrix products are cut towards zero, as tensor cores do
  bool cuts_results = false;  // a result is cut to its type, towards zero, and not rounded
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
  // The activations as they work out in both phases: "bf16", or "bf16 prefill and f32 decode". Quantised
  // caches follow.
  std::string summary() const;
  const Arithmetics& in(Phase phase) const {
    return phases_[static_cast<size_t>(phase)];
  }  // for the common stages
  // The same with a model's own. Throws InputError if the declaration names a stage that is neither.
  Arithmetics in(Phase phase, const Schema& schema) const;
  // The same by phase, for each layer that has settings of its own. Throws InputError for one that is not
  // there.
  std::map<int, std::array<Arithmetics, 3>> by_layer(const Schema& schema) const;

 private:
  std::string text_, origin_;
  DType activations_ = DType::f32;
  std::array<Arithmetics, 3> phases_;
};

}  // namespace firstdiff
