// A rival is a hypothesis about what the engine computed: an edit to one operation of the reference.
// Rivals are made for kinds of operation, so every mixer that is written in those operations gets them.
// Edits run on any thread, so they must not read the trace.
#pragma once

#include <algorithm>

#include "harness/judge/score.h"
#include "harness/trace/cause.h"

namespace firstdiff {

using reference::Site;

constexpr Index kLargestTile = 256;  // kernels work in tiles and chunks of powers of two, up to this

struct Rival {
  using Subject = reference::Edits::Subject;

  Cause cause = Cause::unexplained;
  std::optional<Site> site;  // none: every operation of its kind
  std::string message;       // for a fitted rival, only what it multiplies
  std::function<void(Subject, const LaneView&, double factor)> apply;
  bool fitted = false;
  std::function<void(Arithmetic&)> declare;  // changes the arithmetic of the site's stage, or of all
  // The message of a fitted rival whose factor is no multiplier; empty if that factor proves nothing.
  std::function<std::string(double factor)> tell;
  std::vector<double> starts;  // the fit goes on from the best of these; without any, from 1
  Index norm_group = 0;        // if a fitted rival multiplies a norm's result, the channels of one statistic
  std::vector<Site> watches;   // their latest values are kept in LaneView::notes
  Index piece = 0;             // see ReplayOptions
  // It has many numbers that were read off the tensor, so it counts only where no other rival fits.
  bool loose = false;
  bool exact = false;                              // though loose, it must leave only noise
  bool is_argument = false;                        // a fitted rival multiplies what goes into an activation
  bool alone = false;                              // it cannot be joined with a second
  int layer = kNoLayer;                            // that it was made for, if it is tried in several
  std::shared_ptr<const Rival> second;             // a mistake that was made as well
  std::shared_ptr<const reference::Flags> extent;  // if set, only these elements of the tensor have it

  void edit(Subject subject, const LaneView& lane, double factor) const;
};

// What a survey saw at one site on the way to the diverging tensor.
struct Call {
  Site site;
  Matrix input, value;                        // of its first result
  double least = HUGE_VAL, most = -HUGE_VAL;  // of all its results
  std::optional<Linear> linear;
  Matrix factor;  // what `linear` multiplies
  std::optional<TensorView> table;
  std::optional<reference::Normalisation> norm;
  std::optional<reference::Rotation> rotation;
  std::optional<Activation> function;
  std::optional<double> cap;
  std::optional<Site> scores;  // if the value is the softmax of another site's
  Index softmax = 0;           // the longest row of scores that it took
  bool has_factor = false, is_sum = false, is_decay = false, is_read = false, is_written = false;

  bool is_stage() const { return site.part.empty() || site.part == kAsRead; }
};

// Collects the rivals for a case whose first span has the divergence.
class Rivals {
 public:
  Rivals(const Case& c, const NodeRows& target) : of(c), target(target) {}

  const Case& of;
  const NodeRows& target;
  std::vector<Rival> all;

  const Span& span() const { return of.window.spans[0]; }  // the target's
  const History& history() const { return of.evidence->history(); }
  const StageInfo& stage(Site site) const { return of.evidence->schema.at({of.window.index, site.stage}); }

  // Whether the site is the diverging tensor, or a step of the operation that makes it.
  bool is_in_target(Site site) const {
    return TensorId{of.window.index, site.stage} == target.check.stage->id && site.part != kAsRead &&
           !of.window.has_last_only(site.stage);
  }
  // The diverging tensor in an exact replay with an edit, for a rival that is read off the tensor.
  Matrix exactly(const Rival& rival) const;

  // Whether the site is its layer's first stage with this role, and is not tapped. With such coarse taps, a
  // mistake in one function shows at all its uses together.
  bool is_first_untapped(Site site, Role role) const {
    if (!site.part.empty() || of.window.part != Window::layer || of.tapped.contains(site.stage)) return false;
    const auto layer = of.evidence->schema.layer(of.window.index);
    const auto first = std::ranges::find(layer, role, &StageInfo::role);
    return first != layer.end() && first->id.stage == site.stage;
  }

  // " (the convention NAME)", if following one turns `right` into something that `is_rival`; else empty.
  template <class T, class Test>
  std::string convention_for(Site site, const T& right, Test is_rival) const {
    const Reference& model = of.evidence->model;
    for (size_t i = 0; i < model.conventions.size(); ++i) {
      T changed = right;
      model.follow(i, site, &changed);
      if (is_rival(changed)) return " (the convention " + model.conventions[i].name + ")";
    }
    return {};
  }

  // `edit` takes a T&, and may take the LaneView as well.
  template <class T, class Edit>
  Rival& add(Cause cause, std::optional<Site> site, std::string message, const Edit& edit) {
    return all.emplace_back(
        Rival{cause, site, std::move(message), [edit](Rival::Subject subject, const LaneView& lane, double) {
                if (T** found = std::get_if<T*>(&subject)) {
                  if constexpr (std::is_invocable_v<Edit, T&>) {
                    edit(**found);
                  } else {
                    edit(**found, lane);
                  }
                }
              }});
  }

  // `edit` takes a T& and the fitted number.
  template <class T, class Edit>
  void add_fit(Cause cause, std::optional<Site> site, const std::vector<double>& starts,
               const std::function<std::string(double)>& tell, const Edit& edit) {
    all.push_back({.cause = cause,
                   .site = site,
                   .apply =
                       [edit](Rival::Subject subject, const LaneView&, double factor) {
                         if (T* found = reference::as<T>(subject)) edit(*found, factor);
                       },
                   .fitted = true,
                   .tell = tell,
                   .starts = starts});
  }

  // `values` picks out of a T what is multiplied by a fitted constant.
  template <class T, class Pick>
  void add_scale(Site site, const std::string& what, Pick values) {
    all.push_back({Cause::scale, site, what,
                   [values](Rival::Subject subject, const LaneView&, double factor) {
                     if (T** found = std::get_if<T*>(&subject)) values(**found) *= factor;
                   },
                   true});
  }
};

std::string describe(Site site);  // "k_norm", "the gate (in attn_gated)"

// The same values in memory, had they been written as [columns, rows].
void transpose_in_place(std::span<double> values, Index rows, Index columns);

// For operations that an edit makes of its own accord.
class Untapped : public reference::Taps {
 public:
  bool tap(Stage, Matrix&) override { return false; }
  Matrix load(Stage, const reference::Segment&) override { return {}; }
  bool store(Stage, const reference::Segment&, Matrix&) override { return false; }
  Matrix earlier(TensorId) override { return {}; }
};

// The norm of x, with the lane's noise.
Matrix normalised(const LaneView& lane, const reference::Normalisation& norm, const Matrix& x);

// The usual rivals are tried on every divergence.
// value_rivals.cpp
void propose(Rivals& rivals, Site site, const reference::Result& result);
void propose(Rivals& rivals, Site site, const reference::Terms& terms);
void propose(Rivals& rivals, Site site, const reference::Product& product);
void propose(Rivals& rivals, Site site, const reference::Slice& slice);
void propose(Rivals& rivals, Site site, Activation function);
void propose(Rivals& rivals, Site site, const reference::Departure& departure);
// quantised_rivals.cpp
void propose(Rivals& rivals, Site site, const reference::Lookup& lookup);
void propose_quantised(Rivals& rivals, Site site, const reference::Product& product);
void propose_quantised(Rivals& rivals, Site site, const reference::StateRead& read);
void propose_quantised(Rivals& rivals, Site site, const reference::StateWritten& written);
// norm_rivals.cpp
void propose(Rivals& rivals, Site site, const reference::Normalisation& norm);
void propose_norm_axes(Rivals& rivals, Site site, const reference::Normalisation& norm, const Matrix& input);
// position_rivals.cpp
void propose_stray_rotation(Rivals& rivals, Site site, reference::Rotation rotation);
void propose(Rivals& rivals, Site site, const reference::Rotation& rotation);
void propose(Rivals& rivals, Site site, const reference::Mask& mask);
void propose(Rivals& rivals, Site site, const HeadMap& map);
// state_rivals.cpp
void propose_lost_state(Rivals& rivals, Site site);  // for a Departure that starts from no state
void propose(Rivals& rivals, Site site, const reference::Decay& decay);
void propose(Rivals& rivals, Site site, const reference::StateRead& read);
void propose(Rivals& rivals, Site site, const reference::StateWritten& written);
// padding.cpp
void propose_pads(Rivals& rivals, Site state);

// The further ones are more, and are tried where those leave doubt.
void propose_formulas(Rivals& rivals, const Call& op);                         // formula_rivals.cpp
void propose_other_norms(Rivals& rivals, const Call& op);                      // norm_rivals.cpp
void propose_other_rotations(Rivals& rivals, const Call& op);                  // rotation_rivals.cpp
void propose_partial_sums(Rivals& rivals, const Call& op);                     // sum_rivals.cpp
void propose_carries(Rivals& rivals, std::span<const Call> operations);        // sum_rivals.cpp
void propose_operands(Rivals& rivals, const Call& op);                         // operand_rivals.cpp
void propose_other_states(Rivals& rivals, std::span<const Call> operations);   // state_rivals.cpp
void propose_other_weights(Rivals& rivals, std::span<const Call> operations);  // weight_rivals.cpp

}  // namespace firstdiff
