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

  Tensor read(const TensorKey& key) const override { return reader()->read(key); }
  std::unique_ptr<Reader> reader() const override { return std::make_unique<Joiner>(*this); }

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
      const std::vector<double> term = lines_of(key, rank, *ranks_.own(rank).reader(), 0,
                                                std::ssize(totals) / line_width(table_.at(key.id)));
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
  class Joiner : public Reader {
   public:
    explicit Joiner(const JoinedTrace& trace) : Reader(trace), of_(trace) {
      for (int rank = 0; rank < of_.ranks_.size(); ++rank) readers_.push_back(of_.ranks_.own(rank).reader());
    }

    // A row of a cache has changed if any rank's part of it has.
    std::vector<Rows> changed_rows(const TensorKey& key, int64_t width) override {
      const StageInfo& stage = of_.table_.at(key.id);
      const std::vector<int> from = of_.sources(key);
      const std::optional<TensorKey> before = previous(key);
      if (stage.kind != StageKind::cache || width != stage.width() || !before || of_.sources(*before) != from)
        return Reader::changed_rows(key, width);
      std::vector<Rows> all;
      for (const int rank : from) {
        const int64_t own_width = of_.ranks_.own(rank).share(key.id).stage.width();
        std::ranges::copy(readers_[rank]->changed_rows(key, own_width), std::back_inserter(all));
      }
      return merged(std::move(all), of_.shapes_.at(key)[0]);
    }

   private:
    Tensor read_values(const TensorKey& key, int64_t first, int64_t count) override {
      const std::vector<int> from = of_.sources(key);
      if (from.size() == 1 && of_.ranks_.own(from[0]).shapes().at(key) == of_.shapes_.at(key))
        return readers_[from[0]]->read_rows(key, 1, first, count);
      return values_among_rows(line_width(of_.table_.at(key.id)), first, count,
                               [&](int64_t line, int64_t lines) { return join(key, from, line, lines); });
    }

    Tensor join(const TensorKey& key, const std::vector<int>& from, int64_t first, int64_t lines) {
      const int64_t width = line_width(of_.table_.at(key.id));
      std::vector<double> whole(lines * width);
      const bool adds = of_.is_sum(key.id);
      for (auto rank = from.rbegin(); rank != from.rend();
           ++rank) {  // so that the preferred one's values stay
        const Share& share = of_.ranks_.own(*rank).share(key.id);
        const std::vector<double> own = of_.lines_of(key, *rank, *readers_[*rank], first, lines);
        for (int64_t line = 0; line < lines; ++line) {
          const double* next = own.data() + line * line_width(share.stage);
          for (const Columns& run : share.columns) {
            for (double& value : std::span(whole).subspan(line * width + run.first, run.count))
              value = adds ? value + *next++ : *next++;
          }
        }
      }
      return Tensor::from_values(DType::f64, {lines, width}, whole);
    }

    const JoinedTrace& of_;
    std::vector<std::unique_ptr<Reader>> readers_;  // by rank
  };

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

  // A rank's part of some lines. It may have allocated a longer cache than another, or have every row where
  // another has the last.
  std::vector<double> lines_of(const TensorKey& key, int rank, Reader& reader, int64_t first,
                               int64_t lines) const {
    const ArrangedTrace& own = ranks_.own(rank);
    if (!table_.at(key.id).is_state()) first += own.shapes().at(key)[0] - shapes_.at(key)[0];
    return reader.read_rows(key, line_width(own.share(key.id).stage), first, lines).view().values();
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
