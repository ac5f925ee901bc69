// The trace of a whole model, from those of its ranks.
#include <fmt/format.h>

#include <cmath>
#include <set>

#include "harness/trace/ranks.h"

namespace firstdiff {
namespace {

class JoinedTrace : public Trace {
 public:
  JoinedTrace(Ranks ranks, const TraceHeader& header, int preferred)
      : ranks_(std::move(ranks)), table_(*ranks_.mapping().model().table), preferred_(preferred) {
    header_ = header;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      for (const auto& [key, shape] : ranks_.own(rank).shapes()) {
        if (key.event < std::ssize(header_.events) && !has(key)) add(key);
      }
    }
  }

  Tensor read(const TensorKey& key) const override {
    return join(key, [&](int rank) { return ranks_.own(rank).read(key); });
  }

  std::unique_ptr<Reader> reader() const override {
    const auto readers = std::make_shared<std::vector<std::unique_ptr<Reader>>>();
    for (int rank = 0; rank < ranks_.size(); ++rank) readers->push_back(ranks_.own(rank).reader());
    return reader_of([this, readers](const TensorKey& key) {
      return join(key, [&](int rank) { return (*readers)[rank]->read(key); });
    });
  }

  std::filesystem::path file(std::optional<int> event) const override {
    return ranks_.own(preferred_).file(event);
  }

  bool is_sum(TensorId id) const override { return ranks_.is_sum(id); }

  // Each of R terms is rounded, and so are R - 1 running sums, in an order that is not known. A running sum
  // of k terms has on average at most k/R of Σ term² + total².
  Tensor size_of_terms(const TensorKey& key) const override {
    const Shape& shape = shapes_.at(key);
    std::vector<double> totals(element_count(shape)), sizes = totals;
    for (const int rank : ranks_.holders(key)) {
      const std::vector<double> term = rows_in_use(key, ranks_.own(rank).reader()->read(key));
      for (size_t i = 0; i < term.size(); ++i) {
        totals[i] += term[i];
        sizes[i] += term[i] * term[i];
      }
    }
    for (size_t i = 0; i < sizes.size(); ++i)
      sizes[i] = std::sqrt((sizes[i] + totals[i] * totals[i]) * ranks_.tp_size() / 2);
    return Tensor::from_values(DType::f64, shape, sizes);
  }

 private:
  // The ranks whose values are taken: all for a sum, else one for each part.
  std::vector<int> sources(const TensorKey& key) const {
    std::vector<int> all = ranks_.holders(key);
    if (is_sum(key.id)) return all;
    std::ranges::stable_partition(all, [&](int rank) { return rank == preferred_; });
    std::set<int64_t> covered;
    std::vector<int> needed;
    for (const int rank : all) {
      const size_t before = covered.size();
      for (const Columns& run : ranks_.own(rank).share(key.id).columns) covered.insert(run.first);
      if (covered.size() > before) needed.push_back(rank);
    }
    return needed;
  }

  // A rank that should have a part of the tensor, and has not.
  std::optional<int> lacking_rank(const TensorKey& key, const std::vector<int>& sources) const {
    const int first = sources[0] - ranks_.place(sources[0]).tp;
    for (int tp = 0; tp < ranks_.tp_size(); ++tp) {
      if (ranks_.own(first + tp).has(key)) continue;
      if (is_sum(key.id)) return first + tp;
      const Share due =
          share_of(table_, table_.at(key.id), ranks_.cut_of(key.id).value(), tp, ranks_.tp_size()).value();
      for (const Columns& run : due.columns) {
        const auto has_it = [&](int rank) {
          return std::ranges::count(ranks_.own(rank).share(key.id).columns, run) > 0;
        };
        if (run.count > 0 && std::ranges::none_of(sources, has_it)) return first + tp;
      }
    }
    return std::nullopt;
  }

  void add(const TensorKey& key) {
    const std::vector<int> from = sources(key);
    const int step = header_.events[key.event].step;
    if (const auto rank = lacking_rank(key, from)) {
      if (header_.is_partial() && key.event + 1 == std::ssize(header_.events))
        return;  // it stopped in this step
      throw InputError(ranks_.own(*rank).file(key.event),
                       fmt::format("step {}: rank {} lacks its part of {}, of which rank {} has one", step,
                                   *rank, name_of(key.id), from[0]));
    }
    if (is_sum(key.id) && std::ssize(from) > ranks_.tp_size()) {
      throw InputError(
          ranks_.own(from.back()).file(key.event),
          fmt::format("step {}: {} is a sum, but two stages of the pipeline have it", step, name_of(key.id)));
    }
    const StageInfo& stage = table_.at(key.id);
    Shape shape = stage.row;
    shape.insert(shape.begin(), stage.kind == StageKind::accumulated ? stage.rows : INT64_MAX);
    for (const int rank : from) {
      if (stage.kind != StageKind::accumulated)
        shape[0] = std::min(shape[0], ranks_.own(rank).shapes().at(key)[0]);
    }
    shapes_[key] = std::move(shape);
  }

  // One rank may have allocated a longer cache than another, or have every row where another has the last.
  std::vector<double> rows_in_use(const TensorKey& key, const Tensor& own) const {
    const StageInfo& stage = table_.at(key.id);
    if (stage.kind == StageKind::accumulated) return own.view().values();
    const int64_t rows = shapes_.at(key)[0];
    return own.view().slice_rows(stage.is_state() ? 0 : own.shape[0] - rows, rows).values();
  }

  Tensor join(const TensorKey& key, const std::function<Tensor(int)>& read) const {
    const Shape& shape = shapes_.at(key);
    const std::vector<int> from = sources(key);
    if (from.size() == 1 && ranks_.own(from[0]).shapes().at(key) == shape) return read(from[0]);
    const int64_t width = line_width(table_.at(key.id));
    std::vector<double> whole(element_count(shape));
    const bool adds = is_sum(key.id);
    for (auto rank = from.rbegin(); rank != from.rend(); ++rank) {  // so that the preferred one's values stay
      const Share& share = ranks_.own(*rank).share(key.id);
      const std::vector<double> own = rows_in_use(key, read(*rank));
      for (int64_t line = 0; line < std::ssize(whole) / width; ++line) {
        const double* next = own.data() + line * line_width(share.stage);
        for (const Columns& run : share.columns) {
          for (double& value : std::span(whole).subspan(line * width + run.first, run.count))
            value = adds ? value + *next++ : *next++;
        }
      }
    }
    return Tensor::from_values(DType::f64, shape, whole);
  }

  const Ranks ranks_;
  const Schema& table_;
  int preferred_;
};

}  // namespace

std::shared_ptr<const Trace> join_ranks(const Ranks& ranks, const TraceHeader& header, int preferred) {
  return std::make_shared<JoinedTrace>(ranks, header, preferred);
}

}  // namespace firstdiff
