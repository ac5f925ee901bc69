// The rounding that an engine may do at its declared precision. docs/judge.md gives the reason for each term.
#pragma once

#include <map>

#include "harness/trace/precision.h"
#include "reference/hooks.h"

namespace firstdiff {

using reference::Index;
using reference::Matrix;
using reference::Site;

// The one error of a norm's or a softmax's sum is in every element of the row, so the row's score does not
// average it, and among thousands of rows it reaches 4 σ. This puts the alarm at 6 σ.
constexpr double kSharedErrorMargin = 1.5;

// The variance of (u·|x| + t)·ξ, with ξ uniform on [-1, 1].
Matrix rounding_variance(DType type, const Matrix& x);
void add_rounding_variance(DType type, const Matrix& x, Matrix& variance);
// The squares times `share`, raised to the variance of rounding x. A NaN stays. The last two may be the same.
void at_least_one_rounding(DType type, const Matrix& x, double share, const Matrix& squares,
                           Matrix& variance);

// What the exact lane has learnt about a matrix product or a ReLU, for the noisy lanes.
struct ProductNoise {
  Matrix amplitude;   // of the noise that the product itself adds
  bool skip = false;  // its variance is known in closed form, or nothing depends on it
  Matrix kink;        // the ReLU's input
};
using ProductNoises = std::map<Site, ProductNoise>;

// Adds the variance that Pass::linear adds to y = W x after the product, while it adds the bias.
void add_bias_variance(const Arithmetic& arithmetic, const Linear& linear, const Matrix& y, Matrix& variance);

// An engine rounds equal values alike, so some of its errors come back at every step and do not average out.
struct Recurring {
  uint64_t seed = 0;  // of such errors: the same in all of a lane's windows on one layer
  // Those of the pass, if rows with the same token are to have the same errors, as they do where it repeats.
  std::span<const int32_t> tokens;
};

// One noisy lane.
class Noise : public reference::Rounding {
 public:
  Noise(const Arithmetics& arithmetics, const ProductNoises& products, uint64_t seed, Recurring recurring);

  void stored(Site site, Values x) override;
  void accumulated(Site site, Values x) override { round(arithmetics_.of(site.stage).accumulate, x); }
  void carried(Stage state, Values x) override;
  Matrix update(std::span<double> S, Index row, const reference::Block& w, const reference::Block& k,
                const reference::Block& v, const reference::Block& q) override;
  void cached(Stage state, Matrix& rows) override;
  void fed(Site site, Matrix& x) override;
  void parameters(Site site, Values w) override;
  void angles(Site site, Values x) override;
  void frequencies(Site site, Values f) override;
  void sine(Site site, const Matrix& angles, Matrix& y) override;
  void near_one(Site site, Values x) override;
  void activated(Site site, Activation function, const Matrix& x, Matrix& y) override;
  void decays(Site site, Values w) override;
  void kink(Site site, Matrix& x) override;
  void chunked(Site site, Matrix& log_decay, const reference::Segment& segment) override;
  Index chunk_length(Site site) const override;
  std::optional<reference::ChunkError> solved_at_once(Site site, const reference::DeltaChunk& chunk) override;
  void stored_in_chunk(Site site, Matrix& x) override;
  Matrix inverse(Site site, const reference::Block& unit_lower) override;
  Matrix dot(Site site, const reference::Block& given, const reference::Block& b) override;
  Matrix dot_transposed(Site site, const reference::Block& given, const reference::Block& b) override;
  void positive_sum(Site site, double& total, std::span<const double> values) override;
  std::optional<DType> weight_type(Site site) const override { return arithmetics_.of(site.stage).weights; }
  Matrix product(Site site, const Linear& linear, const Matrix& x) override;

 private:
  // Calls add(values, offset, state) on all of x, or on each row with a state that depends on its token
  // alone.
  template <class Add>
  void in_runs(std::span<double> x, std::span<const int32_t> tokens, Add add);
  std::span<const int32_t> tokens_of(const Values& x) const;
  void round(DType type, Values x) { round(roundoff(type), x); }
  void round(Roundoff r, Values x);
  Roundoff stored_roundoff(Stage stage) const;
  void quantise(const Quantiser& quantiser, Matrix& x);
  // The first factor of one of attention's products, with its quantiser's noise; empty if it has none.
  Matrix quantised_factor(Site site, const reference::Block& a, bool is_query);
  Matrix summed(Site site, Index terms, Matrix y, const Matrix& squares);  // y, with the noise of its sums
  void add(Values x, std::span<const double> amplitude);

  const Arithmetics& arithmetics_;
  const ProductNoises& products_;
  uint64_t state_;
  uint64_t of_tokens_;  // a seed that stays as it is
  Recurring recurring_;
  double exp_bias_;  // one ξ
};

}  // namespace firstdiff
