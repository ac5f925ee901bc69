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
  Index norm_group = 0;  // if a fitted rival multiplies a norm's result, the channels of one statistic
};

// Collects the rivals for a case whose first span has the divergence.
class Rivals {
 public:
  Rivals(const Case& c, const NodeRows& target) : of(c), target(target) {}

  const Case& of;
  const NodeRows& target;
  std::vector<Rival> all;

  const StageInfo& stage(Site site) const { return of.evidence->schema.at({of.window.index, site.stage}); }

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

// value_rivals.cpp
void propose(Rivals& rivals, Site site, const reference::Result& result);
void propose(Rivals& rivals, Site site, const reference::Terms& terms);
void propose(Rivals& rivals, Site site, const reference::Product& product);
void propose(Rivals& rivals, Site site, const reference::Slice& slice);
void propose(Rivals& rivals, Site site, Activation function);
void propose(Rivals& rivals, Site site, const reference::Departure& departure);
inline void propose(Rivals&, Site, const reference::Softmax&) {}
inline void propose(Rivals&, Site, const reference::Constant&) {}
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

}  // namespace firstdiff
