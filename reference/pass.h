// The operations that layers are written in. A pass is one evaluation of one layer on a block of rows,
// which may come from several steps and sequences.
#pragma once

#include <map>
#include <span>

#include "reference/hooks.h"

namespace firstdiff::reference {

Matrix rotate(Rounding& rounding, Site site, Rotation rotation, Matrix x);

class Pass {
 public:
  Pass(std::span<const Segment> segments, Taps& taps, Rounding& rounding, Edits* edits = nullptr)
      : segments_(segments), taps_(taps), rounding_(rounding), edits_(edits) {}

  std::span<const Segment> segments() const { return segments_; }
  Taps& taps() const { return taps_; }
  Rounding& rounding() const { return rounding_; }
  // The operations below do this for themselves.
  template <class Subject>
  void edit(Site site, Subject&& subject) {
    if (edits_) edits_->edit({site.stage, site.part}, &subject);
  }

  // Each of these rounds its result as an activation and, if the site is a stage, taps it.
  Matrix value(Site site, const Matrix& x) { return finish(site, x, x); }
  Matrix linear(Site site, Linear linear, Matrix x);
  Matrix normalise(Site site, Normalisation norm, const Matrix& x);
  Matrix norm(Site site, const Norm& norm, const Matrix& x);
  // x / sqrt(Σx² + ε), or as `rule` says
  Matrix unit_length(Site site, Index head_size, double eps, const Matrix& x,
                     Normalisation::EpsRule rule = Normalisation::EpsRule::under_root);
  Matrix activate(Site site, Activation function, const Matrix& x);
  Matrix add(Site site, Matrix a, Matrix b, TermNames names = {});
  Matrix multiply(Site site, const Matrix& a, const Matrix& b) { return finish(site, a, a.cwiseProduct(b)); }
  Matrix softcap(Site site, double cap, const Matrix& x);  // cap · tanh(x / cap)
  // The channels of a head that turn start at `first`.
  Matrix rotate(Site site, const Rope& rope, Index head_size, const Matrix& x, Index first = 0);

  // These keep the accumulator's precision.
  Matrix inner(Site site, const Matrix& x);
  Matrix dot(Site site, const Block& a, const Block& b) { return rounding_.dot(site, a, b); }
  Matrix dot_transposed(Site site, const Block& a, const Block& b) {
    return rounding_.dot_transposed(site, a, b);
  }
  void softmax(Site site, std::span<double> scores);
  Matrix decay(Site site, Matrix log_decay);

  // These do no arithmetic.
  double constant(Site site, double value, Constant::Kind kind = Constant::factor);
  Matrix parameters(Site site, const Parameters& values, Index rows = 1);
  Matrix per_token(Site site, const Parameters& values);  // the same row for each of the pass's
  Matrix earlier(Site site, TensorId id);                 // a stage of an earlier layer
  Routing route(Stage stage, const Matrix& scores, Matrix weights, int count,
                Groups groups = {});  // see Routing
  void branch(int column, const Matrix& result) { taps_.branch(column, result); }
  Matrix pick(Site site, Slice slice, const Matrix& x);
  HeadMap heads(Site site, HeadMap map);
  Mask causal_mask(Site site, const Segment& segment, Index reach = 0, bool chunked = false);
  bool departs(Site site, Departure::Kind kind);  // false, except under a hypothesis

  // Appends the segment's rows of x to a cache, and returns all of it, which is valid until
  // the next segment's turn.
  Block extend_cache(Stage state, const Segment& segment, const Matrix& x);
  // Returns the `keep` rows before the segment, then its own rows of x. The last `keep` become the state.
  Matrix extend_window(Stage state, const Segment& segment, const Matrix& x, Index keep);
  Matrix load(Stage state, const Segment& segment, Index rows, Index width);
  void store(Stage state, const Segment& segment, Matrix value);

 private:
  Index rows() const { return segments_.empty() ? 0 : segments_.back().first + segments_.back().rows; }
  Rounding::Values by_token(Matrix& x) const { return {elements(x), x.rows() == rows() ? x.rows() : 0}; }
  Matrix finish(Site site, const Matrix& input, Matrix value);

  std::span<const Segment> segments_;
  Taps& taps_;
  Rounding& rounding_;
  Edits* edits_;
  std::map<Stage, Matrix> caches_;
};

}  // namespace firstdiff::reference
