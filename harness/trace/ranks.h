// All that an engine has sent: one trace, or one for each rank of a parallel engine. docs/ranks.md says how
// those are joined. Here a rank is a place in the list, which is also its number in a report.
#pragma once

#include "harness/trace/arranged.h"

namespace firstdiff {

// Lays the user's own keys over a mapping.
using GivenMapping = std::function<void(Mapping&)>;

class Ranks {
 public:
  // Each path is a trace file or a dump folder, or the one path is a folder of those. Throws InputError.
  Ranks(const std::vector<std::filesystem::path>& paths, const MappedModel& model, const GivenMapping& given);
  Ranks(std::shared_ptr<const Trace> trace, const Mapping& mapping);

  // The same tensors, read in another way. With `only`, the others may be left out. Throws InputError if
  // their shapes rule that out.
  Ranks under(const OwnLayout& layout, std::optional<TensorId> only = {}) const;

  const Mapping& mapping() const { return members_[0].mapping; }
  int size() const { return static_cast<int>(members_.size()); }
  int tp_size() const { return members_[0].place.tp_size; }
  const Rank& place(int rank) const { return members_[rank].place; }
  std::optional<int> failed() const { return failed_; }  // the rank whose failure the header has
  const TapPlaces& taps(int rank) const {
    const Member& member = members_[rank];
    return (member.file ? member.file->header() : member.sent->header).taps;
  }

  // The whole model's trace. Where ranks hold the same values, it has this one's.
  std::shared_ptr<const Trace> view(int rank = 0) const;

  // The rest is for an engine with several ranks.
  const ArrangedTrace& own(int rank) const { return *members_[rank].arranged; }
  std::vector<int> holders(const TensorKey& key) const;
  std::optional<Cut> cut_of(TensorId id) const;  // nothing if no rank has the tensor
  bool is_sum(TensorId id) const;
  // Those that may have run any of these layers. A layer that no rank shows may be in either stage beside it.
  std::vector<int> ranks_of_layers(int first, int last) const;

 private:
  struct Member {
    Mapping mapping;
    std::shared_ptr<const Trace> file;  // null for a dump
    std::shared_ptr<const SentTrace> sent;
    std::shared_ptr<const ArrangedTrace> arranged;
    Rank place;
    std::pair<int, int> layers;  // the first and the last that it shows; the embedding is -1
  };

  void place_members();
  void take_declared_places();
  void infer_places();
  void join_headers();
  void arrange(std::optional<TensorId> only);
  Cut infer_cut(TensorId id, const std::vector<std::pair<int, size_t>>& tensors) const;

  std::vector<Member> members_;
  TraceHeader header_;
  std::optional<int> failed_;
  std::map<TensorId, Cut> cuts_;
};

// Throws InputError if a rank lacks its part of a tensor. The result keeps its own copy of the ranks.
std::shared_ptr<const Trace> join_ranks(const Ranks& ranks, const TraceHeader& header, int preferred);

}  // namespace firstdiff
