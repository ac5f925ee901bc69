// One evaluation of a case, exact or noisy. At each traced tensor it goes on from the engine's value.
#pragma once

#include "harness/judge/noise.h"
#include "harness/judge/routing.h"

namespace firstdiff {

// What one lane saw and made. An activation's key has the node kEmpty.
struct LaneResult {
  std::map<StateKey, Matrix> computed;  // each checked tensor, before the engine's took its place
  std::map<StateKey, Matrix> untraced;  // states
  std::map<TensorId, Matrix> read_later;
  Matrix h, before_last;  // see Residual
};

// The stage of the residual stream to which a layer adds its last term; nothing if it does not end in a sum.
std::optional<Stage> stage_before_last(const Schema& schema, int layer);

// Whether a step quantises all of a cache, since the steps before kept it as it was.
bool quantises_old_rows(const Evidence& evidence, int node, TensorId cache);
// The rows at the end of a span's cache that are quantised there. A cache that the trace does not have whole
// is handed from piece to piece as it was computed, so there they are all of the step's so far.
Index newly_quantised_rows(const Case& c, int node, Stage cache);

// Takes a checked tensor in place of LaneResult::computed.
using Computed = std::function<void(StateKey, Matrix)>;

// Lane 0 is the exact one.
LaneResult run_lane(const Case& c, const ReplayOptions& options, int lane, reference::Rounding& rounding,
                    const Chooser& chooser, const Computed& computed = {});

// The exact lane, which also works out the noise of each matrix product. Where a product's input and output
// are both traced, that gives the output's variance outright, and the noisy lanes can leave it out.
class Exact : public reference::Rounding {
 public:
  Exact(const Case& c, const ReplayOptions& options) : case_(c), options_(options) {}

  std::optional<DType> weight_type(Site site) const override {
    return case_.arithmetics.of(site.stage).weights;
  }
  Matrix product(Site site, const Linear& linear, const Matrix& x) override;
  void kink(Site site, Matrix& x) override {
    if (site.branch != Site::kUnshared) products[site].kink = x;
  }

  void attended(const reference::Attended& tile) override;
  bool skips_attention() const override;

  ProductNoises products;
  std::map<Stage, Matrix> closed_form;               // before the result is rounded
  std::map<Stage, Eigen::VectorXd> factor_variance;  // of some of those: see Check

 private:
  std::optional<DType> traced_type(const Matrix& x) const;

  const Case& case_;
  const ReplayOptions& options_;
};

bool has_closed_attention(const Case& c);  // whether ReplayOptions::closed_attention may be set

uint64_t seed_of(const Window& window);
LaneResult run_noisy_lane(
    const Case& c, const ReplayOptions& options, int lane, const Exact& exact, const Chooser& chooser,
    const Computed& computed = [](StateKey, const Matrix&) {});

}  // namespace firstdiff
