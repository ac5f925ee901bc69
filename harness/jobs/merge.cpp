#include "harness/jobs/merge.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "harness/jobs/check.h"
#include "harness/jobs/reach.h"
#include "harness/report/part_text.h"

namespace firstdiff {
namespace {

const ScenarioResult& result_of(const SavedPart& saved) { return saved.report.scenarios.front(); }
const JudgedPart& part_of(const SavedPart& saved) { return *result_of(saved).part; }

void require_alike(const SavedPart& first, const SavedPart& other) {
  const auto require = [&](bool holds, const char* how) {
    if (!holds)
      throw InputError(other.origin,
                       fmt::format("{} than {}, so the two cannot be merged", how, first.origin));
  };
  const Report &a = first.report, &b = other.report;
  const auto terms = [](const Waiver& w) {
    return std::tie(w.layer, w.stage, w.cause, w.reason, w.max_error);
  };
  require(a.fingerprint == b.fingerprint, "it is of another model");
  require(a.reference == b.reference && a.tensors == b.tensors, "it was judged by another reference");
  require(first.layout == other.layout, "it was judged under another mapping");
  require(first.trace == other.trace, "it is of another trace");
  require(std::ranges::is_permutation(a.engine.conventions, b.engine.conventions),
          "it was judged with other conventions");
  require(std::ranges::equal(a.waivers, b.waivers, {}, terms, terms), "it was judged with other waivers");
}

void unite(CellsByBlock& all, const CellsByBlock& more) {
  for (size_t block = 0; block < all.size(); ++block) all[block].add(more.at(block));
}

// Where two parts have rows of one tensor, each figure is the larger of theirs.
void take_worse(Measured& kept, const Measured& other) {
  if (kept.status != Measured::diverged && other.status != Measured::pass) kept.status = other.status;
  for (const auto figure :
       {&Measured::score, &Measured::max_abs, &Measured::relative_l2, &Measured::cosine_gap})
    kept.*figure = std::max(kept.*figure, other.*figure, [](float a, float b) { return is_worse(b, a); });
}

class Merger {
 public:
  explicit Merger(const std::vector<SavedPart>& parts) : parts_(parts), all_(result_of(parts[0])) {
    for (const TensorId id : parts[0].report.tensors) orders_.emplace(id, orders_.size());
    for (const SavedPart& saved : std::span(parts).subspan(1)) add_summary(result_of(saved));
    part().reports = 0;
    for (const SavedPart& saved : parts) part().reports += std::max(1, part_of(saved).reports);
    part().share.clear();
    part().replayed.clear();
    all_.tokens = part().tokens_checked();
    all_.waived = tally_waived(part().for_merge.waived, parts[0].report.waivers.size());
    merge_tensors();
    merge_details();
    merge_findings();
    conclude();
  }

  ScenarioResult& result() { return all_; }
  const SavedPart* first_diverged() const { return first_diverged_; }

 private:
  using Place = std::tuple<int, int, int>;  // an event, a tensor's place in the dataflow, and a sequence

  struct Found {
    Finding finding;
    const SavedPart* by;
  };

  JudgedPart& part() { return *all_.part; }

  Place place_at(int moment, TensorId id) const {
    const JudgedPart::Piece& piece = all_.part->pieces.at(moment);
    return {piece.event, orders_.at(id), piece.seq};
  }

  void add_summary(const ScenarioResult& own) {
    MergeFacts& facts = part().for_merge;
    const MergeFacts& more = own.part->for_merge;
    unite(part().judged, own.part->judged);
    unite(facts.wanted, more.wanted);
    facts.waived.insert(facts.waived.end(), more.waived.begin(), more.waived.end());
    if (facts.doubts.gap.empty()) facts.doubts.gap = more.doubts.gap;
    if (facts.doubts.other.empty()) facts.doubts.other = more.doubts.other;
    if (all_.unchecked.find(own.unchecked) == std::string::npos)
      all_.unchecked += (all_.unchecked.empty() ? "" : "; ") + own.unchecked;
    for (auto& [id, always] : all_.tapped) always = always && own.tapped.contains(id) && own.tapped.at(id);
    for (const auto& [id, always] : own.tapped) all_.tapped.try_emplace(id, false);
    for (const auto& [id, value] : own.sensitivity)
      all_.sensitivity[id] = std::max(all_.sensitivity[id], value);
  }

  void merge_tensors() {
    for (const SavedPart& saved : parts_) {
      for (const Measured& tensor : result_of(saved).tensors)
        take_worse(tensors_.try_emplace(place_at(tensor.moment, tensor.id), tensor).first->second, tensor);
    }
    all_.tensors.clear();
    all_.worst.reset();
    all_.diverged = 0;
    for (const auto& [place, tensor] : tensors_) {
      all_.tensors.push_back(tensor);
      all_.diverged += tensor.status == Measured::diverged ? 1 : 0;
      if (tensor.status == Measured::pass && (!all_.worst || tensor.score > all_.worst->value))
        all_.worst = {tensor.id, tensor.score};
    }
    all_.compared = static_cast<int>(tensors_.size());
  }

  // Each detail is offered with its own part's figures, so the rows that diverge are those that are shown.
  void merge_details() {
    DetailKeeper keeper;
    for (const SavedPart& saved : parts_) {
      std::map<std::pair<int, TensorId>, const Detail*> details;
      for (const Detail& detail : result_of(saved).details)
        details.try_emplace({detail.moment, detail.id}, &detail);
      for (const Measured& tensor : result_of(saved).tensors) {
        if (const auto found = details.find({tensor.moment, tensor.id}); found != details.end())
          keeper.offer(tensor, [&] { return *found->second; });
      }
    }
    all_.details = std::move(keeper).take();
  }

  // As in one check: by step, where a wrong tensor comes before a wrong token, and that before a failure.
  // What a second run showed has no moment, and goes before a divergence of the same tensor.
  bool is_earlier(const Finding& a, const Finding& b) const {
    if (a.moment && b.moment) return place_at(*a.moment, *a.tensor) < place_at(*b.moment, *b.tensor);
    const auto key = [&](const Finding& f) {
      return std::tuple(f.step, f.tensor ? orders_.at(*f.tensor) : INT_MAX, f.moment.has_value(),
                        f.cause != Cause::wrong_tokens);
    };
    return key(a) < key(b);
  }

  // Of parts that found the same tensor, the one with its earliest rows speaks, and then the one that saw
  // most.
  std::pair<int, int64_t> standing_of(const Found& found) const {
    if (!found.finding.moment) return {};
    const JudgedPart& own = part_of(*found.by);
    const JudgedPart::Piece& piece = own.pieces.at(*found.finding.moment);
    const Ranges& cells = own.judged.at(block_of(*found.finding.tensor, own.layers()));
    const Ranges rows = cells.within(piece.cell, piece.end_cell());
    int64_t size = 0;
    for (const auto& [first, end] : cells.runs()) size += end - first;
    return {rows.empty() ? INT_MAX : rows.first(), -size};
  }

  bool goes_before(const Found& a, const Found& b) const {
    return is_earlier(a.finding, b.finding) ||
           (!is_earlier(b.finding, a.finding) && standing_of(a) < standing_of(b));
  }

  void merge_findings() {
    std::optional<Found> first;
    std::vector<Found> found;
    for (const SavedPart& saved : parts_) {
      const ScenarioResult& own = result_of(saved);
      if (own.first && (!first || goes_before({*own.first, &saved}, *first))) first = {*own.first, &saved};
      for (const Finding& finding : own.divergences) {
        if (finding.moment) found.push_back({finding, &saved});
      }
    }
    std::ranges::stable_sort(found, [&](const Found& a, const Found& b) { return goes_before(a, b); });
    list_divergences(found);
    all_.first.reset();
    if (!first) return;
    first_diverged_ = first->by;
    all_.first = first->finding;
    if (!all_.first->moment) return;
    complete_first(*all_.first, part_of(*first->by).for_merge);
    if (!all_.divergences.empty() && !is_earlier(all_.divergences[0], *all_.first))
      all_.divergences[0] = *all_.first;
  }

  // The earliest of each tensor name. One that is in every layer is listed once, as in one check.
  void list_divergences(const std::vector<Found>& found) {
    std::vector<Finding>& listed = all_.divergences = {};
    std::set<TensorId> seen;
    for (const Found& each : found) {
      const Finding& finding = each.finding;
      const auto stands_for_it = [&](const Finding& other) {
        return other.tensor->stage == finding.tensor->stage &&
               std::ranges::count(other.layers, finding.tensor->layer) > 0 &&
               (!is_named(finding.cause) || finding.cause == other.cause);
      };
      if (listed.size() >= kMostListed) return;
      if (!seen.insert(*finding.tensor).second || std::ranges::any_of(listed, stands_for_it)) continue;
      add_layers_alike(listed.emplace_back(finding));
    }
  }

  void add_layers_alike(Finding& finding) const {
    std::vector<int> layers = layers_alike(all_.tensors, *finding.moment, finding.tensor->stage);
    if (!layers.empty()) finding.layers = std::move(layers);
  }

  // With what only the other parts could tell.
  void complete_first(Finding& first, const MergeFacts& of_its_part) {
    add_layers_alike(first);
    const Place place = place_at(*first.moment, *first.tensor);
    const std::optional<TensorId> of_its_own = first.last_sound;
    for (auto at = tensors_.lower_bound({std::get<0>(place), 0, 0}); at != tensors_.lower_bound(place);
         ++at) {
      if (at->second.id != first.tensor && at->second.status == Measured::pass)
        first.last_sound = at->second.id;
    }
    if (first.last_sound != of_its_own) first.last_sound_at.clear();
    MergeFacts& facts = part().for_merge;
    facts.cause_if_everywhere = of_its_part.cause_if_everywhere;
    facts.message_if_everywhere = of_its_part.message_if_everywhere;
    facts.candidates_if_everywhere = of_its_part.candidates_if_everywhere;
    if (facts.message_if_everywhere.empty() || first.cause != Cause::unexplained ||
        !part().has_every_block() || layers_all_diverging(all_.tensors, *first.moment).value_or(0) < 2)
      return;
    first.cause = facts.cause_if_everywhere;
    first.message = facts.message_if_everywhere;
    first.candidates = facts.candidates_if_everywhere;
  }

  void conclude() {
    const MergeFacts& facts = part().for_merge;
    Doubts doubts = facts.doubts;
    // One part may have seen the end of a layer that another could not.
    if (is_empty(without(CellsByBlock(part().judged.size(), facts.kept), part().judged))) {
      doubts.gap = facts.whole_gap;
      all_.unchecked = facts.whole_unchecked;
    }
    settle_verdict(doubts, all_);
    if (const CellsByBlock missing = without(facts.wanted, part().judged);
        !all_.first && !is_empty(missing)) {
      all_.verdict = Verdict::inconclusive;
      all_.reason = "no part judged " + describe(part(), missing);
    }
  }

  const std::vector<SavedPart>& parts_;
  ScenarioResult all_;
  std::map<TensorId, int> orders_;
  std::map<Place, Measured> tensors_;
  const SavedPart* first_diverged_ = nullptr;
};

}  // namespace

SavedPart merge_parts(std::vector<SavedPart> parts, const Reproduction& own) {
  if (parts.empty()) throw InputError("there are no reports to merge");
  for (const SavedPart& other : parts) require_alike(parts[0], other);
  // Whatever is taken from the first of equals must not depend on the order in which they were given.
  std::ranges::stable_sort(parts, [](const SavedPart& a, const SavedPart& b) {
    return std::ranges::lexicographical_compare(part_of(b).judged, part_of(a).judged, {}, &Ranges::runs,
                                                &Ranges::runs);
  });
  Merger merger(parts);
  const SavedPart* diverged = merger.first_diverged();
  SavedPart merged = diverged ? *diverged : parts[0];
  merged.report.scenarios = {std::move(merger.result())};
  if (!diverged) {
    merged.report.command = own.command;
    merged.private_texts.command = own.private_texts.command;
  }
  std::set<std::string> paths(own.private_texts.paths.begin(), own.private_texts.paths.end());
  for (const SavedPart& part : parts)
    paths.insert(part.private_texts.paths.begin(), part.private_texts.paths.end());
  merged.private_texts.paths.assign(paths.begin(), paths.end());
  return merged;
}

}  // namespace firstdiff
