// Rivals for which position, or which head, meets which.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "core/text.h"
#include "harness/diagnose/rival.h"

namespace firstdiff {
namespace {

using reference::Mask;
using reference::Rotation;

constexpr Index kSearch =
    160;  // offsets and lengths are all tried up to here, and beyond it only likely ones

// Every number up to kSearch, powers of two, and the lengths that sequences have had, all under `limit`.
std::set<Index> likely_lengths(const Rivals& rivals, Index limit) {
  std::set<Index> lengths;
  for (Index n = 1; n < limit; n = n < kSearch ? n + 1 : static_cast<Index>(std::bit_ceil<uint64_t>(n + 1)))
    lengths.insert(n);
  const History& history = rivals.of.evidence->history();
  for (int n = 0; n < rivals.target.node; ++n) {
    const bool likely = history[n].rows() > 1 || rivals.target.node - n < kSearch;
    for (const int length : {history[n].length(), history[n].length() + 1}) {
      if (likely && length > 0 && length < limit) lengths.insert(length);
    }
  }
  // In a long step, the rows that are tried begin where the mistake does.
  if (const Index here = history[rivals.target.node].position + rivals.span().first;
      rivals.span().first > 0 && here < limit)
    lengths.insert(here);
  return lengths;
}

Parameters frequencies(double theta, Index pairs, Index width) {
  Parameters f(pairs);
  for (Index m = 0; m < pairs; ++m)
    f[m] = std::pow(theta, -2.0 * static_cast<double>(m) / static_cast<double>(width));
  return f;
}

void propose_positions(Rivals& rivals, std::optional<Site> site, const std::string& name) {
  const History& history = rivals.of.evidence->history();
  const auto segments = rivals.of.window.segments(history);
  const auto add = [&](const std::string& what, auto position) {
    rivals.add<Rotation>(Cause::rope_position, site, name + what, [=](Rotation& r) {
      for (const auto& s : segments) {
        for (Index t = 0; t < s.rows && s.first + t < std::ssize(r.positions); ++t)
          r.positions[s.first + t] = position(s.step_start(), s.before + t);
      }
    });
  };
  add(" turns nothing, as if every token were at position 0", [](Index, Index) { return 0; });
  add(" counts positions from the start of the step, not of the sequence", [](Index, Index t) { return t; });
  add(" gives every token of the step the position of its first", [](Index start, Index) { return start; });
  const Index here = segments[0].position;
  const Index step_rows = segments[0].step_end() - segments[0].step_start();
  std::set<Index> offsets{-step_rows, step_rows, here, segments[0].step_start()};
  for (Index n = -8; n <= 8; ++n) offsets.insert(n);
  for (const Index other : likely_lengths(rivals, here + kSearch)) offsets.insert(other - here);
  if (segments[0].before > 0) offsets.insert({-here, -segments[0].before});  // a count that starts again
  offsets.erase(0);
  for (const Index n : offsets) {
    add(fmt::format(" uses position {} for position {} (off by {:+})", here + n, here, n),
        [n](Index start, Index t) { return start + t + n; });
  }
}

void propose_layouts(Rivals& rivals, std::optional<Site> site, const std::string& name, Site seen_at,
                     const Rotation& right) {
  const Index d = right.head_size, span = 2 * std::ssize(right.frequencies);
  const auto add = [&](const std::string& what, const Rotation& wrong) {
    rivals.add<Rotation>(Cause::rope_layout, site, name + what, [wrong](Rotation& r) {
      if (r.head_size != wrong.head_size) return;
      std::vector<double> positions = std::move(r.positions);
      std::vector<Index> ends = std::move(r.ends);
      r = wrong;
      r.positions = std::move(positions);
      r.ends = std::move(ends);
    });
  };
  // The channels that turn are the first of a head, or in latent attention the last.
  const auto with = [&](Parameters f, bool neighbours, Index distance, bool at_other_end = false) {
    Rotation other = right;
    other.first = (right.first > 0) != at_other_end ? d - 2 * std::ssize(f) : 0;
    other.step = neighbours ? 2 : 1;
    other.distance = neighbours ? 1 : distance;
    other.frequencies = std::move(f);
    return other;
  };
  const bool neighbours = right.step == 2;
  add(neighbours ? " pairs the two halves, not neighbours" : " pairs neighbours, not the two halves",
      with(right.frequencies, !neighbours, span / 2));
  for (const Index other : std::set<Index>{d, d / 2, d / 4, 3 * d / 4, 2 * span, span / 2}) {
    if (other == span || other < 2 || other > d || other % 2 != 0) continue;
    add(fmt::format(" turns {} channels of each head, not {}", other, span),
        with(frequencies(right.theta, other / 2, other), neighbours, other / 2));
    add(fmt::format(" turns {} channels of each head, not {}, at the right frequencies", other, span),
        with(frequencies(right.theta, other / 2, span), neighbours, other / 2));
  }
  if (right.first > 0) {
    add(" turns the first channels of each head, not the last",
        with(right.frequencies, neighbours, span / 2, true));
  } else if (span < d) {
    const Parameters wide = frequencies(right.theta, span / 2, d);
    add(" takes its frequencies from the head's width, not the rotary width",
        with(wide, neighbours, span / 2));
    add(" pairs channels half a head apart, not half the rotary width",
        with(right.frequencies, false, d / 2));
    add(" takes its frequencies and pairs from the head's width, not the rotary width",
        with(wide, false, d / 2));
    add(" turns the last channels of each head, not the first",
        with(right.frequencies, neighbours, span / 2, true));
  }
  for (const double theta : {right.theta, right.theta / 10, right.theta * 10, right.theta / 2,
                             right.theta * 2, 1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7}) {
    add(theta == right.theta ? " ignores the scaling of its frequencies"
                             : fmt::format(" has the base {:g}, not {:g}", theta, right.theta),
        with(frequencies(theta, span / 2, span), neighbours, span / 2));
  }
  for (const DType type : {DType::bf16, DType::f16}) {
    Parameters rounded = right.frequencies;
    for (const DType step : {DType::f32, type}) round_to(step, rounded);
    const std::string convention =
        rivals.convention_for(seen_at, right, [&](const Rotation& r) { return r.frequencies == rounded; });
    rivals.add<Rotation>(
        Cause::precision, site,
        fmt::format("{} has its frequencies rounded to {}{}", name, info(type).name, convention),
        [type](Rotation& r) { round_to(type, r.frequencies); });
  }
  Rotation backwards = right;
  for (double& f : backwards.frequencies) f = -f;
  add(" turns the wrong way", backwards);
}

void propose_blends(Rivals& rivals, std::optional<Site> site, const std::string& name, Site seen_at,
                    const Rotation& right, const Yarn& yarn) {
  const Yarn usual;
  for (const bool truncate : {true, false}) {
    for (const bool own_bounds : {true, false}) {
      const Yarn other{yarn.factor, yarn.context, own_bounds ? yarn.fast : usual.fast,
                       own_bounds ? yarn.slow : usual.slow, truncate};
      if (other == yarn || (!own_bounds && yarn.fast == usual.fast && yarn.slow == usual.slow)) continue;
      std::string what = own_bounds
                             ? ""
                             : fmt::format(" takes YaRN's usual beta_fast and beta_slow, not {:g} and {:g}",
                                           yarn.fast, yarn.slow);
      if (truncate != yarn.truncate)
        what += fmt::format("{} {} YaRN's blend to whole pairs", own_bounds ? "" : ", and",
                            truncate ? "rounds" : "does not round");
      what += rivals.convention_for(seen_at, right, [&](const Rotation& r) { return r.yarn == other; });
      rivals.add<Rotation>(Cause::rope_layout, site, name + what,
                           [other](Rotation& r) { r.change_yarn(other); });
    }
  }
}

// YaRN and LongRoPE
void propose_scalings(Rivals& rivals, std::optional<Site> site, const std::string& name, Site seen_at,
                      const Rotation& right) {
  if (right.yarn) propose_blends(rivals, site, name, seen_at, right, *right.yarn);
  if (right.amplitude != 1) {
    const std::string factor = fmt::format("its attention factor of {:.4g}", right.amplitude);
    rivals.add<Rotation>(Cause::scale, site, fmt::format("{} lacks {}", name, factor),
                         [](Rotation& r) { r.amplitude = 1; });
    rivals.add<Rotation>(Cause::scale, site, fmt::format("{} applies {} twice", name, factor),
                         [](Rotation& r) { r.amplitude *= r.amplitude; });
    rivals.add<Rotation>(Cause::rope_layout, site,
                         name + " ignores its scaling: the frequencies, and " + factor, [](Rotation& r) {
                           const Index pairs = std::ssize(r.frequencies);
                           r.frequencies = frequencies(r.theta, pairs, 2 * pairs);
                           r.amplitude = 1;
                           r.context = 0;
                         });
  }
  if (right.context == 0) return;
  const auto convention = [&](bool is_long) {
    return rivals.convention_for(seen_at, right, [&](const Rotation& r) {
      return r.context == 0 && (r.frequencies != right.frequencies) == is_long;
    });
  };
  rivals.add<Rotation>(Cause::rope_layout, site,
                       fmt::format("{} keeps the frequencies of a short sequence past {} positions{}", name,
                                   right.context, convention(false)),
                       [](Rotation& r) { r.context = 0; });
  if (right.long_ratios.empty()) return;
  rivals.add<Rotation>(Cause::rope_layout, site,
                       fmt::format("{} takes the frequencies of a long sequence within {} positions{}", name,
                                   right.context, convention(true)),
                       [](Rotation& r) { std::ranges::fill(r.ends, r.context + 1); });
}

void propose_reaches(Rivals& rivals, Site site, const Mask& mask) {
  const auto add = [&](Index reach, const std::string& message) {
    rivals.add<Mask>(Cause::mask, site, message, [reach](Mask& m) {
      for (Index t = 0; t < m.segment.rows; ++t) m.begin[t] = std::max<Index>(0, m.end[t] - reach);
    });
  };
  if (mask.chunked) {
    add(mask.reach,
        fmt::format("the window of {} slides, where it should start at a multiple of that", mask.reach));
    add(INT32_MAX,
        fmt::format("the chunks of {} are ignored: a token sees every earlier position", mask.reach));
    return;
  }
  rivals.add<Mask>(Cause::mask, site,
                   fmt::format("the window of {} moves in whole chunks, and does not slide", mask.reach),
                   [](Mask& m) {
                     for (Index t = 0; t < m.segment.rows; ++t)
                       m.begin[t] = (m.end[t] - 1) / m.reach * m.reach;
                   });
  if (mask.segment.step_end() > mask.reach && mask.segment.step_end() - mask.segment.step_start() > 1) {
    rivals.add<Mask>(
        Cause::mask, site,
        fmt::format(
            "the step's tokens see only its last {} positions, as if it filled a ring before it attended",
            mask.reach),
        [](Mask& m) {
          for (Index t = 0; t < m.segment.rows; ++t)
            m.begin[t] = std::clamp(m.segment.step_end() - m.reach, m.begin[t], m.end[t]);
        });
  }
  const auto add_length = [&](Index reach) {
    add(reach,
        fmt::format("the sliding window is {} too {}: a token sees {} positions, not {}",
                    std::abs(reach - mask.reach), reach > mask.reach ? "long" : "short", reach, mask.reach));
  };
  // Where the step has only one position beyond the window, no window at all would fit just as well.
  add_length(mask.reach + 1);
  add(INT32_MAX, fmt::format("the sliding window of {} is ignored, or too long: in this step a token sees "
                             "every earlier position",
                             mask.reach));
  std::set<Index> others = likely_lengths(rivals, mask.length);
  others.insert({mask.reach - 1, mask.reach / 2, 2 * mask.reach});
  for (const Index reach : others) {
    if (reach > 0 && reach < mask.length && reach != mask.reach && reach != mask.reach + 1) add_length(reach);
  }
}

}  // namespace

void propose(Rivals& rivals, Site site, const Rotation& rotation) {
  propose_positions(rivals, site, describe(site));
  if (rotation.frequencies.empty()) return;  // a traced model uses the positions in some other way
  propose_layouts(rivals, site, describe(site), site, rotation);
  propose_scalings(rivals, site, describe(site), site, rotation);
  if (rivals.is_first_untapped(site, Role::rotation)) {
    propose_positions(rivals, std::nullopt, "RoPE");
    propose_layouts(rivals, std::nullopt, "RoPE", site, rotation);
    propose_scalings(rivals, std::nullopt, "RoPE", site, rotation);
  }
}

void propose_stray_rotation(Rivals& rivals, Site site, Rotation rotation) {
  rotation.positions.clear();
  for (const auto& s : rivals.of.window.segments(rivals.of.evidence->history())) {
    for (Index t = 0; t < s.rows; ++t) rotation.positions.push_back(static_cast<double>(s.position + t));
  }
  rivals.add<reference::Result>(
      Cause::rope_layout, site, "RoPE is also applied to " + describe(site),
      [=](reference::Result& r, const LaneView& lane) {
        if (r.value.cols() % rotation.head_size == 0 && r.value.rows() <= std::ssize(rotation.positions)) {
          r.value = reference::rotate(lane.rounding, site, rotation, r.value);
        }
      });
}

void propose(Rivals& rivals, Site site, const Mask& mask) {
  // `range` gives the positions that the query at `position` sees, in a step that began at `start`.
  const auto add = [&](Cause cause, const std::string& message, auto range) {
    const std::pair<Index, Index> last = range(mask.segment.step_start(), mask.length - 1);
    if (last.second <= std::max<Index>(last.first, 0)) return;  // all zeros say nothing of a mask
    rivals.add<Mask>(cause, site, message, [range](Mask& m) {
      for (Index t = 0; t < m.segment.rows; ++t) {
        const std::pair<Index, Index> seen = range(m.segment.step_start(), m.segment.position + t);
        m.end[t] = std::clamp<Index>(seen.second, 0, m.length);
        m.begin[t] = std::min(std::max(seen.first, m.begin[t]), m.end[t]);  // a sliding window stays
      }
    });
  };
  if (mask.reach > 0) propose_reaches(rivals, site, mask);
  add(Cause::state_not_read, "attention sees only this step's tokens, not the cache",
      [](Index start, Index at) { return std::pair(start, at + 1); });
  if (const Index here = mask.segment.position; mask.segment.before > 0) {
    add(Cause::state_not_read,
        fmt::format("after the step's first {} tokens, attention sees only the later ones, not the cache",
                    mask.segment.before),
        [here](Index, Index at) { return std::pair(at < here ? 0 : here, at + 1); });
  }
  add(Cause::mask, "the causal mask is not offset by the length of the cache",
      [](Index start, Index at) { return std::pair(0, at - start + 1); });
  add(Cause::mask, "there is no causal mask: tokens see later ones",
      [](Index, Index) { return std::pair(0, INT32_MAX); });
  add(Cause::mask, "attention sees only the cache, not this step's tokens",
      [](Index start, Index) { return std::pair(0, start); });
  for (const int n : {-1, 1, -2, 2}) {
    add(Cause::mask,
        fmt::format("each token sees {} {} than it should, at the end", std::abs(n),
                    n < 0 ? "fewer positions" : "more positions"),
        [n](Index, Index at) { return std::pair(0, at + 1 + n); });
  }
  for (Index tile = 2; tile <= kLargestTile; tile *= 2) {
    rivals.add<Mask>(Cause::mask, site,
                     fmt::format("attention also sees empty rows, up to a multiple of {}", tile),
                     [tile](Mask& m) { m.padding = (tile - m.length % tile) % tile; });
  }
  for (Index rows = 1; rows <= 8; ++rows) {
    rivals.add<Mask>(Cause::mask, site,
                     fmt::format("attention also sees empty rows past the end, {} of them", rows),
                     [rows](Mask& m) { m.padding = rows; });
  }
  for (const Index n : likely_lengths(rivals, mask.length)) {
    add(Cause::mask, fmt::format("attention sees only the first {} of {} positions", n, mask.length),
        [n](Index, Index at) { return std::pair(0, std::min(n, at + 1)); });
    if (mask.reach == 0)
      add(Cause::mask, fmt::format("attention sees only the last {}", counted(n, "position")),
          [n](Index, Index at) { return std::pair(at + 1 - n, at + 1); });
    if (n <= 4)
      add(Cause::mask, fmt::format("attention skips the first {}", counted(n, "position")),
          [n](Index, Index at) { return std::pair(n, at + 1); });
  }
}

void propose(Rivals& rivals, Site site, const HeadMap& map) {
  constexpr const char* kTiled = "in turn (0 1 0 1)";
  constexpr const char* kRuns = "in runs (0 0 1 1)";
  rivals.add<HeadMap>(
      Cause::head_mapping, site,
      fmt::format("the {} heads of {} take their {} shared heads {}, not {}", map.heads, describe(site),
                  map.sources, map.tiled ? kRuns : kTiled, map.tiled ? kTiled : kRuns),
      [](HeadMap& m) { m.tiled = !m.tiled; });
  for (int sources = 1; sources < map.sources; ++sources) {
    if (map.heads % sources != 0) continue;
    rivals.add<HeadMap>(
        Cause::head_mapping, site,
        fmt::format("{} uses only {} of its {} shared heads", describe(site), sources, map.sources),
        [sources](HeadMap& m) { m.sources = sources; });
  }
}

}  // namespace firstdiff
