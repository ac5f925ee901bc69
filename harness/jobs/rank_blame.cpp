// A split tensor says by itself whose part is wrong. A sum over ranks does not, so each rank's share of it is
// replayed: the product with only that rank's inputs, or its experts, or its rows of the embedding.
#include "harness/jobs/rank_blame.h"

#include <fmt/format.h>

#include <cmath>

#include "harness/jobs/focus.h"
#include "harness/report/wording.h"

namespace firstdiff {
namespace {

using reference::Product;
using reference::Site;

// A share explains an error only if it leaves less than this of its square, and the rest is within noise.
constexpr double kMostLeftByShare = 0.05;

// The products whose sum over ranks an engine takes in one all-reduce.
enum class Reduced { mixer, mlp, own };

enum class Dealing { by_input, by_expert };

class Blame {
 public:
  Blame(const Ranks& ranks, const Evidence& evidence, const Scene& scene, Finding& finding)
      : ranks_(ranks),
        schema_(evidence.schema),
        focus_(evidence, scene, *finding.tensor, 2 * kLanes),
        id_(*finding.tensor),
        holders_(ranks.holders(focus_.key())),
        exact_(focus_.exact()),
        variance_(focus_.variance()),
        finding_(finding) {}

  void run() {
    if (ranks_.tp_size() == 1) return blame_stages();
    if (ranks_.is_sum(id_)) return blame_terms();
    std::map<int, Matrix> values;  // of the whole tensor, with the replay's where the rank has no part
    for (const int rank : holders_) values[rank] = values_of(rank);
    finding_.ranks = worst_of([&](int rank) { return score(values[rank] - exact_); });
    const bool is_whole = ranks_.cut_of(id_)->kind == Cut::whole ||
                          line_width(ranks_.own(holders_[0]).share(id_).stage) == line_width(focus_.stage());
    const bool agree = is_whole && std::ranges::all_of(values, [&](const auto& each) {
                         return each.second == values[holders_[0]];
                       });
    if (is_whole && !focus_.stage().is_state() && exact_.allFinite()) {
      for (const Reduced reduced : {Reduced::mlp, Reduced::mixer}) {
        for (const Dealing dealing : dealings_of(reduced)) {
          if (is_unreduced(reduced, dealing, values) || (agree && lacks_a_share(reduced, dealing))) return;
        }
      }
    }
    if (agree &&
        (!finding_.untapped.empty() || holders_.size() > 1 || !dealings_of(own_reduction()).empty())) {
      blame_stages();
      finding_.message += "; no rank has another value, so the taps do not single one out";
    } else if (finding_.ranks.size() < holders_.size()) {
      finding_.message +=
          fmt::format("; what the other ranks hold of {} is within noise", name_of(id_.stage));
    }
  }

 private:
  // Every rank that took part in the tensor, or in those before it that are not tapped.
  void blame_stages() {
    const auto depth = [&](TensorId id) {
      return id.layer != kNoLayer ? id.layer : schema_.at(id).in_head ? schema_.layers() : -1;
    };
    std::set<int> all;
    for (const int holder : holders_) {
      for (int tp = 0; tp < ranks_.tp_size(); ++tp) all.insert(holder - ranks_.place(holder).tp + tp);
    }
    if (!finding_.untapped.empty()) {
      for (const int rank : ranks_.ranks_of_layers(depth(finding_.untapped.front()), depth(id_)))
        all.insert(rank);
    }
    finding_.ranks.assign(all.begin(), all.end());
  }

  Matrix values_of(int rank) const {
    const Share& share = ranks_.own(rank).share(id_);
    const Tensor tensor = ranks_.own(rank).read(focus_.key());
    Matrix whole = exact_;
    if (focus_.stage().kind == StageKind::accumulated) {
      const std::vector<double> own = tensor.view().values();
      std::ranges::copy(own, whole.data() + share.columns[0].first);
      return whole;
    }
    std::vector<Index> columns;
    for (const Columns& run : share.columns) {
      for (Index i = 0; i < run.count; ++i) columns.push_back(run.first + i);
    }
    // A cache that is too short is wrong, but an activation may have only its last row.
    const Index count = std::ssize(columns);  // any further ones are padding
    Matrix own = Matrix::Zero(exact_.rows(), share.stage.width());
    if (!focus_.stage().is_state()) own.leftCols(count) = exact_(Eigen::indexing::all, columns);
    whole(Eigen::indexing::all, columns) = focus_.rows_of(tensor, std::move(own)).leftCols(count);
    return whole;
  }

  // As the judge scores a tensor. A quantised cache may be as far off as its quantiser reaches.
  double score(const Matrix& error) const {
    const Matrix z2 = error.cwiseAbs2().cwiseQuotient(variance_ + focus_.reach().cwiseAbs2());
    if (!z2.allFinite()) return HUGE_VAL;
    const Index head = focus_.stage().head_width();
    return std::sqrt(std::max(Matrix::Map(z2.data(), z2.size() / head, head).rowwise().mean().maxCoeff(),
                              z2.maxCoeff() / 16));
  }

  // Those over the alarm. Where the tensor failed a finer test, those that are not far better than the worst.
  std::vector<int> worst_of(const std::function<double(int)>& score_of) const {
    std::map<int, double> scores;
    double worst = 0;
    for (const int rank : holders_) worst = std::max(worst, scores[rank] = score_of(rank));
    std::vector<int> all;
    for (const auto& [rank, own] : scores) {
      if (worst > kAlarm ? own > kAlarm : own >= worst / 2) all.push_back(rank);
    }
    return all;
  }

  bool explains(const Matrix& left, const Matrix& error) const {
    return score(left) <= kAlarm && left.squaredNorm() < kMostLeftByShare * error.squaredNorm();
  }

  static std::optional<Reduced> reduction_of(Stage stage) {
    if (name_of(stage).starts_with("mixer_out")) return Reduced::mixer;
    if (name_of(stage).starts_with("mlp_out") || stage == Stage::shared_out || stage == Stage::experts_out)
      return Reduced::mlp;
    return std::nullopt;
  }
  Reduced own_reduction() const { return reduction_of(id_.stage).value_or(Reduced::own); }

  bool is_in(Reduced reduced, Stage stage) const {
    return schema_.order({id_.layer, stage}) <= schema_.order(id_) &&
           (reduced == Reduced::own ? stage == id_.stage && ranks_.is_sum(id_)
                                    : reduction_of(stage) == reduced);
  }

  // The first tensor of that sum, if the diverging one is not before it.
  const StageInfo* start_of(Reduced reduced) const {
    if (id_.layer == kNoLayer) return is_in(reduced, id_.stage) ? &focus_.stage() : nullptr;
    for (const StageInfo& stage : schema_.layer(id_.layer)) {
      if (is_in(reduced, stage.id.stage)) return &stage;
    }
    return nullptr;
  }

  std::vector<Dealing> dealings_of(Reduced reduced) const {
    const StageInfo* start = start_of(reduced);
    if (!start) return {};
    if (start->id.stage == Stage::experts_out) return {Dealing::by_input, Dealing::by_expert};
    return {Dealing::by_input};
  }

  // Zeroes the columns of the other ranks if `own`, or else those of this one.
  void keep_columns(Matrix& x, const StageInfo* stage, int tp, bool own) const {
    std::vector<Columns> columns;
    if (stage && stage->width() == x.cols()) {
      Cut cut = ranks_.cut_of(stage->id).value_or(Cut());
      if (cut.kind == Cut::whole) cut.kind = Cut::chunks;
      if (const auto share = share_of(schema_, *stage, cut, tp, ranks_.tp_size())) columns = share->columns;
    } else if (const auto run = units_of(x.cols(), Cut::chunks, tp, ranks_.tp_size())) {
      columns = {*run};
    }
    Eigen::RowVectorXd kept = Eigen::RowVectorXd::Constant(x.cols(), own ? 0 : 1);
    for (const Columns& run : columns) kept.segment(run.first, run.count).setConstant(own ? 1 : 0);
    x.array().rowwise() *= kept.array();
  }

  // The tensor, had the sum only this rank's share if `own`, or else all the others.
  Matrix replayed(Reduced reduced, Dealing dealing, int rank, bool own, bool with_bias) const {
    const int tp = ranks_.place(rank).tp;
    Case c = focus_.of();
    const int start = schema_.order(start_of(reduced)->id);
    for (const Stage stage : focus_.of().window.tapped) {
      const StageInfo& between = schema_.at({id_.layer, stage});
      if (schema_.order(between.id) < start || schema_.order(between.id) >= schema_.order(id_) ||
          (between.width() != schema_.hidden() && !is_in(reduced, stage)))
        continue;
      c.tapped.erase(stage);
      c.size_of_terms.erase(stage);
      std::erase(c.window.tapped, stage);
      std::erase(c.window.last_only, stage);
    }
    const bool by_expert = dealing == Dealing::by_expert;
    if (by_expert && c.tapped.contains(Stage::expert_weights))
      keep_columns(c.tapped.at(Stage::expert_weights), nullptr, tp, own);
    const Tokens tokens = c.window.tokens(c.evidence->history());
    const auto edit = [&](Site site, reference::Edits::Subject subject, const LaneView&) {
      auto* result = site.part.empty() ? reference::as<reference::Result>(subject) : nullptr;
      if (result && by_expert && site.stage == Stage::expert_weights)
        keep_columns(result->value, nullptr, tp, own);
      if (result && site.stage == Stage::embed) {
        const Columns rows =
            units_of(c.evidence->model.vocab, Cut::chunks, tp, ranks_.tp_size()).value_or(Columns());
        for (Index t = 0; t < result->value.rows(); ++t) {
          if ((tokens[t] >= rows.first && tokens[t] < rows.first + rows.count) != own)
            result->value.row(t).setZero();
        }
      }
      auto* product = reference::as<Product>(subject);
      const bool of_expert = site.part == reference::kBranchOutput;
      const bool is_last = of_expert ? !by_expert : site.part.empty() || site.part == "its product";
      if (!product || !is_last || !is_in(reduced, site.stage)) return;
      keep_columns(product->input,
                   of_expert ? nullptr : schema_.find(schema_.at({id_.layer, site.stage}).inputs.at(0)), tp,
                   own);
      if (!with_bias) product->linear.bias.clear();
    };
    const Replay result =
        replay(c, {.lanes = 0, .edit = edit, .only = id_.stage, .near_ties = &focus_.near_ties()});
    return focus_.seen(result.checks.at(0).exact);
  }

  std::string term_of(Reduced reduced) const {
    return reduced == Reduced::mixer ? "the mixer's output" : "the MLP's output";
  }

  void conclude(Cause cause, std::vector<int> ranks, std::string message) {
    finding_.cause = cause;
    finding_.ranks = std::move(ranks);
    finding_.message = std::move(message);
    finding_.candidates.clear();
    finding_.sites.clear();
  }

  // Whether each rank that is wrong has gone on with its own share in place of the sum.
  bool is_unreduced(Reduced reduced, Dealing dealing, const std::map<int, Matrix>& values) {
    const auto has_own_share = [&](int rank) {
      const Matrix& own = values.at(rank);
      return explains(own - replayed(reduced, dealing, rank, true, true), own - exact_) ||
             explains(own - replayed(reduced, dealing, rank, true, false), own - exact_);
    };
    if (!std::ranges::all_of(finding_.ranks, has_own_share)) return false;
    conclude(
        Cause::term_dropped, finding_.ranks,
        fmt::format("{} was not summed over the ranks: on {}, {} has that rank's own partial sum alone, as "
                    "after a skipped all-reduce",
                    term_of(reduced), numbered("rank", finding_.ranks), name_of(id_.stage)));
    return true;
  }

  // Whether `error` is a multiple of a rank's share. If so, it concludes.
  bool is_multiple(int rank, const Matrix& error, const Matrix& share, const std::string& what) {
    if (explains(error + share, error)) {
      conclude(Cause::term_dropped, {rank},
               fmt::format("rank {}'s partial sum is missing from {}", rank, what));
      return true;
    }
    const Matrix weighted = share.array() / (variance_.array() + variance_.mean());
    const double factor = weighted.cwiseProduct(error).sum() / weighted.cwiseProduct(share).sum();
    if (!explains(error - factor * share, error)) return false;
    conclude(
        Cause::scale, {rank},
        fmt::format("rank {}'s partial sum enters {} with a factor: scale {:.4g}", rank, what, 1 + factor));
    return true;
  }

  bool lacks_a_share(Reduced reduced, Dealing dealing) {
    const int first = holders_[0] - ranks_.place(holders_[0]).tp;
    for (int rank = first; rank < first + ranks_.tp_size(); ++rank) {
      if (is_multiple(rank, focus_.engine() - exact_, exact_ - replayed(reduced, dealing, rank, false, true),
                      term_of(reduced)))
        return true;
    }
    return false;
  }

  // The ranks' terms are traced. An engine may have dealt the work in one of a few ways, and the bias may be
  // on any one rank or spread over all. The way that clears the most ranks is taken to be the engine's.
  void blame_terms() {
    finding_.ranks = holders_;
    std::map<int, Matrix> terms, best;
    for (const int rank : holders_) terms[rank] = values_of(rank);
    for (const Dealing dealing : dealings_of(own_reduction())) {
      std::map<int, Matrix> shares;
      Matrix bias = exact_;
      for (const int rank : holders_)
        bias -= shares[rank] = replayed(own_reduction(), dealing, rank, true, false);
      for (size_t carrier = 0; carrier <= holders_.size(); ++carrier) {
        std::map<int, Matrix> due = shares;
        for (const int rank : holders_) {
          if (carrier == holders_.size()) due[rank] += bias / static_cast<double>(holders_.size());
          if (carrier < holders_.size() && rank == holders_[carrier]) due[rank] += bias;
        }
        const std::vector<int> wrong = worst_of([&](int rank) { return score(terms[rank] - due[rank]); });
        if (wrong.size() >= finding_.ranks.size()) continue;
        finding_.ranks = wrong;
        best = std::move(due);
      }
    }
    if (best.empty()) {
      finding_.message +=
          "; no rank's partial sum is its share of the product, so the taps do not single one out";
      return;
    }
    const int rank = finding_.ranks[0];
    if (finding_.ranks.size() > 1 ||
        !is_multiple(rank, terms[rank] - best[rank], best[rank], std::string(name_of(id_.stage))))
      finding_.message += "; the other ranks' partial sums are their shares of the product";
  }

  const Ranks& ranks_;
  const Schema& schema_;
  const Focus focus_;
  TensorId id_;
  std::vector<int> holders_;
  Matrix exact_, variance_;
  Finding& finding_;
};

}  // namespace

void blame_ranks(const Ranks& ranks, const Evidence& evidence, const Scene& scene, Finding& finding) {
  Blame(ranks, evidence, scene, finding).run();
}

}  // namespace firstdiff
