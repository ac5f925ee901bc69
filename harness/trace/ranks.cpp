#include "harness/trace/ranks.h"

#include <fmt/format.h>

#include <climits>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "harness/trace/dump_files.h"
#include "harness/trace/dump_folder.h"
#include "harness/trace/hdf5_trace.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

int number_of(const Rank& rank) { return rank.pp * rank.tp_size + rank.tp; }

// A dump goes by its folder.
std::string label_of(const SentTrace& sent) {
  const fs::path file = sent.file();
  return printable((file.filename() == "manifest.json" ? file.parent_path() : file).string(), 1000);
}

std::pair<int, int> layers_shown(const SentTrace& sent, const Schema& table) {
  std::pair<int, int> in_layers(INT_MAX, INT_MIN), outside = in_layers;
  for (const SentTensor& tensor : sent.tensors) {
    const TensorId id = tensor.joint.parts[0];
    const int at = id.layer != kNoLayer ? id.layer : table.at(id).in_head ? table.layers() : -1;
    auto& range = id.layer != kNoLayer ? in_layers : outside;
    range = {std::min(range.first, at), std::max(range.second, at)};
  }
  // Any stage may have a copy of the embedding or the logits, so those count only where there is nothing
  // else.
  return in_layers.first != INT_MAX ? in_layers : std::pair(outside.second, outside.second);
}

bool is_same_event(const Event& a, const Event& b) {
  return a.op == b.op && a.inner == b.inner && a.recomputed_from == b.recomputed_from;
}

// Whether one of a shape's axes starts a row of this width.
bool shows_rows_of(const Shape& shape, int64_t width) {
  int64_t row = 1;
  for (auto axis = shape.rbegin(); axis != shape.rend() && row < width; ++axis) row *= *axis;
  return row == width;
}

// The folder that holds all of several ranks, unless it is a dump itself.
std::optional<fs::path> common_folder(const std::vector<fs::path>& paths) {
  const auto parent = [](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(path) / "..") / "";
  };
  const fs::path folder = parent(paths[0]);
  const bool is_common =
      std::ranges::all_of(paths, [&](const fs::path& each) { return parent(each) == folder; });
  return paths.size() > 1 && is_common && !fs::exists(folder / "manifest.json") ? std::optional(folder)
                                                                                : std::nullopt;
}

}  // namespace

Ranks::Ranks(const std::vector<fs::path>& given_paths, const MappedModel& model, const GivenMapping& given) {
  if (given_paths.empty()) throw InputError("no trace was given");
  std::vector<fs::path> paths = given_paths.size() == 1 ? find_ranks(given_paths[0]) : given_paths;
  const bool is_folder_of_ranks = given_paths.size() == 1 && !paths.empty();
  if (paths.empty()) paths = given_paths;
  for (size_t i = 0; i < paths.size(); ++i) {
    require_trace_at(paths[i]);
    for (size_t earlier = 0; earlier < i; ++earlier) {
      if (fs::equivalent(paths[i], paths[earlier])) throw InputError(paths[i], "this rank is given twice");
    }
  }
  Mapping shared(model);
  if (const auto folder = is_folder_of_ranks ? given_paths[0] : common_folder(paths))
    shared.lay_over_file_in(*folder);
  for (const fs::path& path : paths) {
    Member& member = members_.emplace_back(Member{shared});
    const bool is_dump = fs::is_directory(path);
    if (is_dump) member.mapping.lay_over_file_in(path);
    if (given) given(member.mapping);
    if (is_dump) {
      member.sent = read_dump_folder(path, member.mapping);
    } else {
      member.file = open_hdf5_trace(path);
      if (paths.size() > 1 || !member.mapping.is_empty()) member.sent = as_sent(member.file, member.mapping);
    }
  }
  if (!members_[0].sent) return;
  place_members();
  join_headers();
  if (is_folder_of_ranks) header_.scenario = fs::canonical(given_paths[0]).filename();
  arrange({});
}

Ranks::Ranks(std::shared_ptr<const Trace> trace, const Mapping& mapping) {
  Member& member = members_.emplace_back(Member{mapping, std::move(trace)});
  if (mapping.is_empty()) return;
  member.sent = as_sent(member.file, mapping);
  arrange({});
}

Ranks Ranks::under(const OwnLayout& layout, std::optional<TensorId> only) const {
  Ranks other = *this;
  for (Member& member : other.members_) {
    if (!member.sent) member.sent = as_sent(member.file, member.mapping);
    member.mapping.layout = layout;
  }
  other.arrange(only);
  return other;
}

void Ranks::place_members() {
  const auto declares = [](const Member& member) { return member.sent->header.rank.has_value(); };
  for (Member& member : members_) {
    if (declares(member) != declares(members_[0])) {
      const Member& without = declares(member) ? members_[0] : member;
      throw InputError(label_of(*without.sent), "it does not say which \"rank\" it is, though another does");
    }
    if (size() > 1 && member.sent->tensors.empty())
      throw InputError(label_of(*member.sent), "this rank has no tensors, so nothing would be seen of it");
    member.layers = layers_shown(*member.sent, *mapping().model().table);
  }
  declares(members_[0]) ? take_declared_places() : infer_places();
  for (const Member& member : members_) {
    for (const Member& earlier : members_) {
      if (earlier.place.pp >= member.place.pp || earlier.layers.second < member.layers.first) continue;
      throw InputError(label_of(*member.sent),
                       fmt::format("its layers do not follow those of {}, which is an earlier stage of the "
                                   "pipeline; number the layers as the checkpoint does",
                                   label_of(*earlier.sent)));
    }
  }
}

void Ranks::take_declared_places() {
  for (Member& member : members_) {
    const Rank &own = member.place = *member.sent->header.rank, &first = place(0);
    if (own.tp_size == first.tp_size && own.pp_size == first.pp_size) continue;
    throw InputError(label_of(*member.sent),
                     fmt::format("it has tp_size {} and pp_size {}, but {} has {} and {}", own.tp_size,
                                 own.pp_size, label_of(*members_[0].sent), first.tp_size, first.pp_size));
  }
  std::ranges::stable_sort(members_, {}, [](const Member& member) { return number_of(member.place); });
  const int due = tp_size() * place(0).pp_size;
  for (int rank = 0; rank < std::max(due, size()); ++rank) {
    if (rank < size() && number_of(place(rank)) < rank) {
      throw InputError(label_of(*members_[rank].sent),
                       fmt::format("it says that it is rank {}, and so does {}", rank - 1,
                                   label_of(*members_[rank - 1].sent)));
    }
    if (rank >= size() || number_of(place(rank)) > rank) {
      throw InputError(
          label_of(*members_[0].sent),
          fmt::format("it is one of {} ranks, and rank {} (tp {}, pp {}) is missing; give them all", due,
                      rank, rank % tp_size(), rank / tp_size()));
    }
  }
}

// The traces are in the order of their ranks, and a new stage starts where the layers move on.
void Ranks::infer_places() {
  std::vector<int> starts{0};
  int reached = members_[0].layers.second;
  for (int rank = 1; rank < size(); ++rank) {
    const auto [first, last] = members_[rank].layers;
    if (first > reached) starts.push_back(rank);
    if (last < members_[starts.back()].layers.first) {
      throw InputError(label_of(*members_[rank].sent),
                       fmt::format("its layers come before those of {}; give the ranks in their order",
                                   label_of(*members_[starts.back()].sent)));
    }
    reached = std::max(reached, last);
  }
  const int stages = static_cast<int>(starts.size()), each = stages > 1 ? starts[1] : size();
  starts.push_back(size());
  for (int stage = 1; stage < stages; ++stage) {
    if (const int count = starts[stage + 1] - starts[stage]; count != each) {
      throw InputError(label_of(*members_[starts[stage]].sent),
                       fmt::format("its stage of the pipeline has {}, and the first has {}; is one missing?",
                                   counted(count, "rank"), each));
    }
  }
  for (int rank = 0; rank < size(); ++rank) members_[rank].place = {rank % each, each, rank / each, stages};
}

// Where a rank has stopped early, the others' later steps cannot be judged.
void Ranks::join_headers() {
  const auto length = [](const Member& member) {
    const TraceHeader& header = member.sent->header;
    return std::tuple(header.events.size(), !header.failure, !header.is_partial());
  };
  const auto shortest = std::ranges::min_element(members_, {}, length);
  header_ = shortest->sent->header;
  header_.scenario = members_[0].sent->header.scenario;
  header_.schema = {};
  if (header_.failure) failed_ = static_cast<int>(shortest - members_.begin());
  for (const Member& member : members_) {
    const TraceHeader& own = member.sent->header;
    const auto require = [&](bool same, const std::string& what) {
      if (same) return;
      throw InputError(label_of(*member.sent),
                       fmt::format("it differs from {} in {}, so they are not ranks of one run",
                                   label_of(*shortest->sent), what));
    };
    for (size_t i = 0; i < header_.events.size(); ++i) {
      require(is_same_event(own.events[i], header_.events[i]), fmt::format("step {}", own.events[i].step));
      // Often only one rank samples.
      Tokens& generated = header_.events[i].generated;
      if (generated.empty()) generated = own.events[i].generated;
      require(own.events[i].generated.empty() || own.events[i].generated == generated,
              fmt::format("the tokens that step {} generated", own.events[i].step));
    }
    require(own.events.size() == header_.events.size() || header_.is_partial(), "its number of steps");
    require(nlohmann::json::parse(own.precision.json_text()) ==
                nlohmann::json::parse(header_.precision.json_text()),
            "its precision");
    require(own.conventions == header_.conventions, "its conventions");
    if (header_.fingerprint.empty()) header_.fingerprint = own.fingerprint;
    require(own.fingerprint.empty() || own.fingerprint == header_.fingerprint, "its model");
    require(member.mapping.layout == shortest->mapping.layout &&
                member.mapping.exact_replicas == shortest->mapping.exact_replicas,
            "the layout that its mapping declares");
    if (!header_.second_run.failure && (own.second_run.failure || !own.second_run.doubt.empty()))
      header_.second_run = own.second_run;
  }
}

void Ranks::arrange(std::optional<TensorId> only) {
  const Schema& table = *mapping().model().table;
  if (size() == 1) {
    Member& member = members_[0];
    member.arranged = std::make_shared<ArrangedTrace>(member.sent, member.mapping,
                                                      whole_shares(*member.sent, &table, only));
    return;
  }
  std::map<TensorId, std::vector<std::pair<int, size_t>>> tensors;  // as a rank and an index
  for (int rank = 0; rank < size(); ++rank) {
    const std::vector<SentTensor>& sent = members_[rank].sent->tensors;
    for (size_t i = 0; i < sent.size(); ++i) {
      if (only && std::ranges::count(sent[i].joint.parts, *only) == 0) continue;
      for (const TensorId id : sent[i].joint.parts) tensors[id].emplace_back(rank, i);
    }
  }
  cuts_.clear();
  std::vector<Shares> shares(size());
  for (const auto& [id, sent] : tensors) {
    const Cut cut = cuts_[id] = infer_cut(id, sent);
    for (const auto& [rank, unused] : sent) {
      if (!shares[rank].contains(id))
        shares[rank].emplace(id, share_of(table, table.at(id), cut, place(rank).tp, tp_size()).value());
    }
  }
  for (int rank = 0; rank < size(); ++rank) {
    Member& member = members_[rank];
    member.arranged = std::make_shared<ArrangedTrace>(member.sent, member.mapping, std::move(shares[rank]));
  }
}

// A shape may fit in two ways: half of two rows is as much as the last row whole, and a cache may have any
// length. The best cut is the one whose rows the axes show, and then the one that gives the most rows. If
// that leaves a tie, a state is split and an activation is whole.
Cut Ranks::infer_cut(TensorId id, const std::vector<std::pair<int, size_t>>& tensors) const {
  const Schema& table = *mapping().model().table;
  const std::optional<Join> join = mapping().layout.join_of(id);
  std::vector<Cut> cuts;
  if (tp_size() > 1 && join.value_or(Join::split) == Join::split) {
    cuts = {{Cut::chunks}, {Cut::spread}};
    const Shape& shape = members_[tensors[0].first].sent->tensors[tensors[0].second].shape;
    if (id.stage == Stage::logits && !shape.empty()) cuts.push_back({Cut::padded, shape.back()});
  }
  if (cuts.empty() || !join) cuts.insert(table.at(id).is_state() ? cuts.end() : cuts.begin(), Cut());

  std::optional<std::pair<std::pair<int, int>, Cut>> best;
  std::optional<std::pair<size_t, InputError>> refusal;  // that of the cut which fits the most tensors
  for (const Cut cut : cuts) {
    std::pair<int, int> doubts;
    size_t fitting = 0;
    Shares shares;  // of one rank
    for (const auto& [rank, index] : tensors) {
      const SentTrace& sent = *members_[rank].sent;
      const SentTensor& tensor = sent.tensors[index];
      if (fitting > 0 && tensors[fitting - 1].first != rank) shares.clear();
      for (const TensorId part : tensor.joint.parts) {
        if (shares.contains(part)) continue;
        if (auto share = share_of(table, table.at(part), cut, place(rank).tp, tp_size()))
          shares.emplace(part, *std::move(share));
      }
      if (!std::ranges::all_of(tensor.joint.parts, [&](TensorId part) { return shares.contains(part); }))
        break;
      try {
        const Shape shape = layouts_of(sent, tensor, mapping().layout, shares)[0].shape();
        const StageInfo& stage = shares.at(tensor.joint.parts[0]).stage;
        if (tensor.shape.size() > 1 && tensor.joint.parts.size() == 1 &&
            mapping().layout.axes_of(stage).empty())
          doubts.first += shows_rows_of(tensor.shape, stage.width()) ? 0 : 1;
        doubts.second += !stage.is_state() && shape[0] < sent.tokens_of(tensor) ? 1 : 0;
      } catch (const InputError& error) {
        const std::string as =
            cut.kind == Cut::whole
                ? ""
                : fmt::format("as the share of one of {} tensor-parallel ranks, ", tp_size());
        const char* hint = cuts.size() > 1 && fitting == 0 ? "; is a rank missing, or one too many?" : "";
        if (!refusal || fitting > refusal->first || (fitting == refusal->first && cut.kind == Cut::chunks))
          refusal.emplace(fitting, sent.refusal(index, as + error.what() + hint));
        break;
      }
      ++fitting;
    }
    if (fitting == tensors.size() && (!best || doubts < best->first)) best.emplace(doubts, cut);
  }
  if (best) return best->second;
  if (refusal) throw refusal->second;
  throw members_[tensors[0].first].sent->refusal(
      tensors[0].second, fmt::format("{} cannot be split among {} ranks", name_of(id), tp_size()));
}

std::shared_ptr<const Trace> Ranks::view(int rank) const {
  if (size() > 1) return join_ranks(*this, header_, rank);
  return members_[0].arranged ? members_[0].arranged : members_[0].file;
}

std::vector<int> Ranks::holders(const TensorKey& key) const {
  std::vector<int> all;
  for (int rank = 0; rank < size(); ++rank) {
    if (own(rank).has(key)) all.push_back(rank);
  }
  return all;
}

std::optional<Cut> Ranks::cut_of(TensorId id) const {
  const auto found = cuts_.find(id);
  return found == cuts_.end() ? std::nullopt : std::optional(found->second);
}

bool Ranks::is_sum(TensorId id) const { return tp_size() > 1 && mapping().layout.join_of(id) == Join::sum; }

std::vector<int> Ranks::ranks_of_layers(int first, int last) const {
  std::vector<int> all;
  for (int rank = 0; rank < size(); ++rank) {
    const auto rules_out = [&](const Member& other) {
      return (other.place.pp < place(rank).pp && other.layers.second >= last) ||
             (other.place.pp > place(rank).pp && other.layers.first <= first);
    };
    if (std::ranges::none_of(members_, rules_out)) all.push_back(rank);
  }
  return all;
}

}  // namespace firstdiff
