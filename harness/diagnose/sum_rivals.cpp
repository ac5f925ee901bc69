// Rivals in which a sum lacks some of its terms, or has some twice: a product's, a convolution's, the
// experts', and that of a scan across the edges of its chunks.
#include <fmt/format.h>

#include <algorithm>

#include "harness/diagnose/rival.h"

namespace firstdiff {
namespace {

using reference::elements;
using reference::Product;
using reference::Result;
using reference::StateRead;
using reference::StateWritten;

// `use` gets the words for a part of n terms, and the factor of each term.
template <class Use>
void for_each_share(Index n, Use use) {
  for (const Index ranks : {2, 3, 4, 8}) {
    for (Index rank = 0; rank < ranks && n % ranks == 0; ++rank) {
      const auto with = [&](double own, double others) {
        Eigen::RowVectorXd factors = Eigen::RowVectorXd::Constant(n, others);
        factors.segment(rank * n / ranks, n / ranks).setConstant(own);
        return factors;
      };
      const std::string share = fmt::format("share {} of {}", rank, ranks);
      use("lacks " + share, with(0, 1));
      if (ranks > 2) use("has only " + share, with(1, 0));
    }
  }
}

void propose_inputs(Rivals& rivals, Site site, const std::string& what, const Eigen::RowVectorXd& factors) {
  rivals.add<Product>(
      Cause::term_dropped, site,
      fmt::format("the sum over the {} inputs of {} {}", factors.size(), describe(site), what),
      [factors](Product& p) {
        if (p.input.cols() == factors.size()) p.input.array().rowwise() *= factors.array();
      });
}

// Where the product is the tensor itself, the error is projected on each input's term. That finds the one
// term, run of terms or thread's stride of terms whose loss would explain most.
void propose_lost_terms(Rivals& rivals, const Call& op) {
  constexpr Index kRowsAtOnce = 64;
  const NodeRows& target = rivals.target;
  const Index n = op.linear->inputs(), outputs = op.linear->outputs();
  if (target.rows != op.factor.rows() || target.exact().cols() != outputs) return;
  const Matrix error = target.engine() - target.exact();
  Matrix pulls = Matrix::Zero(target.rows, n);
  Eigen::RowVectorXd sizes = Eigen::RowVectorXd::Zero(n);
  for (Index first = 0; first < outputs; first += kRowsAtOnce) {
    const Index count = std::min(kRowsAtOnce, outputs - first);
    const Matrix weights = reference::Weights{op.linear->weight, {}}.rows(first, count);
    pulls += reference::times(error.middleCols(first, count), weights);
    sizes += weights.colwise().squaredNorm();
  }
  // By how much the squared error shrinks if a term is left out.
  const Eigen::RowVectorXd gains = -2 * pulls.cwiseProduct(op.factor).colwise().sum() -
                                   sizes.cwiseProduct(op.factor.colwise().squaredNorm());
  const auto best_group = [&](Index groups, auto group_of) {
    Eigen::VectorXd sums = Eigen::VectorXd::Zero(groups);
    for (Index k = 0; k < n; ++k) sums[group_of(k)] += gains[k];
    Index best = 0;
    sums.maxCoeff(&best);
    Eigen::RowVectorXd factors(n);
    for (Index k = 0; k < n; ++k) factors[k] = group_of(k) == best ? 0 : 1;
    return std::pair(best, factors);
  };
  for (Index size = 1; size < n && size <= kLargestTile; size *= 2) {
    const auto [run, without_run] = best_group((n + size - 1) / size, [size](Index k) { return k / size; });
    propose_inputs(rivals, op.site, fmt::format("lacks {} of them, from number {} on", size, run * size),
                   without_run);
    if (size == 1) continue;
    const auto [lane, without_lane] = best_group(size, [size](Index k) { return k % size; });
    propose_inputs(rivals, op.site, fmt::format("lacks one in every {}, from number {} on", size, lane),
                   without_lane);
  }
}

// The error of a running sum in 16 bits depends on every partial sum, so it is worked out once, term by term.
void propose_narrow_sums(Rivals& rivals, const Call& op) {
  constexpr Index kMostTerms = 1 << 25;  // in all rows and outputs
  const Index n = op.linear->inputs();
  if (op.factor.size() * op.linear->outputs() > kMostTerms || op.value.rows() != op.factor.rows()) return;
  const Matrix weights =
      reference::Weights{op.linear->weight, rivals.of.arithmetics.of(op.site.stage).weights}.rows(
          0, op.linear->outputs());
  const Matrix right = reference::times_transposed(op.factor, weights);
  for (const DType type : {DType::bf16, DType::f16}) {
    for (const Index block : {1, 8, 16, 32, 64, 128}) {
      if (block >= n) continue;
      Matrix sum = Matrix::Zero(right.rows(), right.cols());
      for (Index first = 0; first < n; first += block) {
        const Index count = std::min(block, n - first);
        sum +=
            reference::times_transposed(op.factor.middleCols(first, count), weights.middleCols(first, count));
        round_to(type, elements(sum));
      }
      rivals.add<Result>(
          Cause::precision, op.site,
          fmt::format(R"({} rounds its running sum to {} after every {} terms; if that is meant, )"
                      R"(declare "accumulate")",
                      describe(op.site), info(type).name, block),
          [change = Matrix(sum - right)](Result& r) {
            if (r.value.rows() >= change.rows() && r.value.cols() == change.cols())
              r.value.topRows(change.rows()) += change;
          });
    }
  }
}

void propose_parts_of_product(Rivals& rivals, const Call& op) {
  const Index n = op.linear->inputs();
  for_each_share(n, [&](const std::string& what, const Eigen::RowVectorXd& factors) {
    propose_inputs(rivals, op.site, what + ", as a rank would", factors);
  });
  for (const Index count : {1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 128}) {
    if (count >= n) break;
    Eigen::RowVectorXd factors = Eigen::RowVectorXd::Ones(n);
    factors.tail(count).setZero();
    propose_inputs(rivals, op.site, fmt::format("lacks the last {}", count), factors);
    if (count == 1) propose_inputs(rivals, op.site, "lacks the first", factors.reverse());
  }
  const bool ends_sublayer = rivals.stage(op.site).role == Role::term && !rivals.is_in_target(op.site);
  // One kernel makes all the products, and with coarse taps they show together.
  for (Index tile = 8; tile <= kLargestTile && ends_sublayer; tile *= 2) {
    rivals.add<Product>(Cause::term_dropped, std::nullopt,
                        fmt::format("every product sums whole tiles of {} inputs alone", tile),
                        [tile](Product& p) { p.input.rightCols(p.input.cols() % tile).setZero(); });
  }
  if (!op.linear->bias.empty()) {
    rivals.add_fit<Product>(
        Cause::scale, op.site, {2},
        [name = describe(op.site)](double factor) {
          return fmt::format("the bias of {} is added {:.3g} times", name, factor);
        },
        [](Product& p, double factor) {
          for (double& b : p.linear.bias) b *= factor;
        });
  }
  if (!rivals.is_in_target(op.site) || !op.site.part.empty()) return;
  propose_lost_terms(rivals, op);
  propose_narrow_sums(rivals, op);
}

void propose_columns(Rivals& rivals, Site site, const std::string& message,
                     const Eigen::RowVectorXd& factors) {
  rivals.add<Result>(Cause::term_dropped, site, message, [factors](Result& r) {
    if (r.value.cols() == factors.size()) r.value.array().rowwise() *= factors.array();
  });
}

void propose_lost_experts(Rivals& rivals, const Call& op) {
  const Index n = op.value.cols();
  for_each_share(n, [&](const std::string& what, const Eigen::RowVectorXd& factors) {
    propose_columns(rivals, op.site, fmt::format("the sum over the experts {}, as a rank would", what),
                    factors);
  });
  for (Index e = 0; e < n; ++e) {
    if (op.value.col(e).isZero(0)) continue;
    propose_columns(rivals, op.site, fmt::format("expert {} is left out of the sum", e),
                    Eigen::RowVectorXd::Ones(n) - Eigen::RowVectorXd::Unit(n, e));
  }
  for (Index place = 0; place < rivals.stage(op.site).chosen; ++place) {
    rivals.add<Result>(Cause::term_dropped, op.site,
                       fmt::format("each token's choice number {} is left out of the sum", place + 1),
                       [place](Result& r) {
                         for (Index t = 0; t < r.value.rows(); ++t)
                           r.value(t, reference::ranking(r.value, t)[place]) = 0;
                       });
  }
}

// A chunk hands on the state that it began with, times the product of its decays, plus its own updates.
// `weight` gives the factor that the engine has in place of that product, from it and from the last decay.
template <class Weight>
void propose_carry(Rivals& rivals, Site state, Site decay, Index piece, Cause cause, const char* what,
                   Weight weight) {
  const std::string chunk = piece > 0 ? fmt::format("each chunk of {} tokens", piece) : "the step";
  Rival& rival = rivals.add<StateWritten>(
      cause, state, fmt::format("{} hands on the state that it began with {}", chunk, what),
      [=](StateWritten& w, const LaneView& lane) {
        if (w.segment.rows == 0) return;
        const auto decays = lane.notes.at(decay).middleRows(w.segment.first, w.segment.rows).array();
        if (w.value.size() % decays.cols() != 0) return;
        const Eigen::ArrayXd whole = decays.colwise().prod(), last = decays.row(decays.rows() - 1);
        const Index each = w.value.size() / decays.cols();
        Matrix::Map(w.value.data(), decays.cols(), each) +=
            (weight(whole, last) - whole).matrix().asDiagonal() *
            Matrix::Map(lane.notes.at(state).data(), decays.cols(), each);
      });
  rival.watches = {state, decay};
  rival.piece = piece;
}

void propose_decays_of_carry(Rivals& rivals, Site state, Site decay, Index piece) {
  using Array = Eigen::ArrayXd;
  propose_carry(rivals, state, decay, piece, Cause::term_dropped, "undecayed",
                [](const Array& whole, const Array&) -> Array { return Array::Ones(whole.size()); });
  propose_carry(rivals, state, decay, piece, Cause::term_dropped, "not at all, but only its own updates",
                [](const Array& whole, const Array&) -> Array { return Array::Zero(whole.size()); });
  propose_carry(rivals, state, decay, piece, Cause::term_dropped, "decayed by its last token alone",
                [](const Array&, const Array& last) -> Array { return last; });
  propose_carry(rivals, state, decay, piece, Cause::term_dropped, "without its last token's decay",
                [](const Array& whole, const Array& last) -> Array { return whole / last; });
  propose_carry(rivals, state, decay, piece, Cause::update_order, "decayed twice",
                [](const Array& whole, const Array&) -> Array { return whole.square(); });
}

// The state that is stored has had its last token's decay, or the whole step's, once more.
void propose_late_decays(Rivals& rivals, Site state, Site decay) {
  for (const bool whole : {false, true}) {
    rivals
        .add<StateWritten>(
            Cause::update_order, state,
            fmt::format("{} decays once more before it is stored, as {} made it", describe(state),
                        whole ? "the whole step" : "its last token"),
            [=](StateWritten& w, const LaneView& lane) {
              const Index rows = whole ? w.segment.rows : std::min<Index>(w.segment.rows, 1);
              const Eigen::VectorXd again = lane.notes.at(decay)
                                                .middleRows(w.segment.first + w.segment.rows - rows, rows)
                                                .colwise()
                                                .prod();
              if (w.value.size() % again.size() != 0) return;
              Matrix::Map(w.value.data(), again.size(), w.value.size() / again.size()).array().colwise() *=
                  again.array();
            })
        .watches = {decay};
  }
}

// What one token at the start of each chunk, or of the step, does to the state.
void propose_decays_at_edges(Rivals& rivals, Site decay, Index piece) {
  const auto segments = rivals.of.window.segments(rivals.history());
  const Index edge = piece > 0 ? piece : rivals.span().first;
  const std::string chunk = edge > 0 ? fmt::format("each chunk of {} tokens", edge) : "the step";
  for (const int times : {0, 2}) {
    rivals.add<reference::Decay>(
        times == 0 ? Cause::term_dropped : Cause::update_order, decay,
        fmt::format("the first token of {} {}", chunk,
                    times == 0 ? "does not decay the state" : "decays the state twice"),
        [=](reference::Decay& d) {
          for (const auto& s : segments) {
            for (Index t = 0; t < s.rows && s.first + t<d.value.rows(); t += piece> 0 ? piece : s.rows)
              d.value.row(s.first + t) = d.value.row(s.first + t).array().pow(times);
          }
        });
  }
}

void propose_reads_at_edges(Rivals& rivals, Site state, Index piece) {
  const History& history = rivals.history();
  const auto add = [&](Cause cause, const std::string& what, const auto& change) {
    Rival& rival = rivals.add<StateRead>(
        cause, state, fmt::format("each chunk of {} tokens after the first {}", piece, what),
        [&history, change](StateRead& r, const LaneView& lane) {
          if (r.segment.position > history[r.segment.id].position) change(r.value, lane);
        });
    rival.watches = {state};
    rival.piece = piece;
  };
  const std::string name = describe(state);
  add(Cause::state_not_read, "starts from a zero " + name,
      [](Matrix& value, const LaneView&) { value.setZero(); });
  const std::string stale = fmt::format("starts from the {} that the step began with", name);
  // The replay of a later piece has not seen the step's start.
  if (const int parent = history[rivals.target.node].parent; rivals.span().first == 0) {
    add(Cause::state_stale, stale,
        [](Matrix& value, const LaneView& lane) { value = lane.notes.at(lane.site); });
  } else if (rivals.of.evidence->has(parent, rivals.stage(state).id)) {
    add(Cause::state_stale, stale,
        [start = read_state(*rivals.of.evidence, parent, rivals.stage(state))](
            Matrix& value, const LaneView&) { value = start; });
  }
  if (rivals.stage(state).kind != StageKind::accumulated) return;
  add(Cause::precision, fmt::format("gets {} in bf16", name),
      [](Matrix& value, const LaneView&) { round_to(DType::bf16, elements(value)); });
}

// Where the results are right up to a chunk's edge, each head's carry is fitted: as a multiple of the right
// one, plus one of what the chunk before began with. Each edge is fitted to the chunk that follows it.
void propose_any_carry(Rivals& rivals, Site state, Index piece) {
  constexpr Index kMostEdges = 8;
  constexpr double kNudge = 1e-3;
  const NodeRows& target = rivals.target;
  const StageInfo& stage = *target.check.stage;
  const Index heads = rivals.stage(state).rows, size = stage.head_width(), edges = (target.rows - 1) / piece;
  const auto is_wrong = [&](Index first) {
    return (target.z().middleRows(first, std::min(piece, target.rows - first)).array().abs() > 4 * kAlarm)
        .any();
  };
  if (stage.role != Role::scan || stage.width() != heads * size || edges > kMostEdges || is_wrong(0)) return;
  if (!is_wrong(piece) && (edges < 2 || !is_wrong(2 * piece))) return;
  const auto rival_with = [&, start = rivals.history()[target.node].position + rivals.span().first,
                           id = target.node](const std::vector<Matrix>& factors) {
    Rival rival{
        Cause::scale, state,
        fmt::format("the state that a chunk of {} tokens hands on is off by a factor for each head", piece),
        [=](Rival::Subject subject, const LaneView& lane, double) {
          auto* read = reference::as<StateRead>(subject);
          if (!read || read->segment.id != id || read->segment.position == start) return;
          const Matrix& own = factors[(read->segment.position - start) / piece - 1];
          read->value +=
              own.col(0).asDiagonal() * read->value + own.col(1).asDiagonal() * lane.notes.at(lane.site);
        }};
    rival.watches = {state};
    rival.piece = piece;
    rival.loose = true;
    return rival;
  };
  std::vector<Matrix> factors(edges, Matrix::Zero(heads, 2));
  for (Index edge = 0; edge < edges; ++edge) {
    const Matrix now = rivals.exactly(rival_with(factors));
    std::array<Matrix, 2> slopes;
    for (Index k = 0; k < 2; ++k) {
      std::vector<Matrix> nudged = factors;
      nudged[edge].col(k).setConstant(kNudge);
      slopes[k] = (rivals.exactly(rival_with(nudged)) - now) / kNudge;
    }
    const Index first = (edge + 1) * piece, rows = std::min(piece, target.rows - first);
    for (Index head = 0; head < heads; ++head) {
      const auto own = [&](const reference::Block& x) -> Eigen::ArrayXXd {
        return x.block(first, head * size, rows, size);
      };
      const Eigen::ArrayXXd a = own(slopes[0]), b = own(slopes[1]), left = own(target.engine()) - own(now);
      // b less its part along a. The first chunk may have begun with nothing.
      const double along = (a * b).sum() / a.square().sum();
      const Eigen::ArrayXXd rest = b - along * a;
      const double second =
          rest.square().sum() > 1e-12 * a.square().sum() ? (rest * left).sum() / rest.square().sum() : 0;
      const Eigen::RowVector2d found((a * left).sum() / a.square().sum() - along * second, second);
      if (found.allFinite()) factors[edge].row(head) = found;
    }
  }
  rivals.all.push_back(rival_with(factors));
}

// The state is stored as it was before the step's last `lost` tokens.
void propose_early_store(Rivals& rivals, Site state, Index lost) {
  const Node& node = rivals.history()[rivals.target.node];
  Rival& rival = rivals.add<StateWritten>(
      Cause::state_stale, state,
      fmt::format("{} lacks the last {} of the step's tokens", describe(state), lost),
      [id = rivals.target.node, end = node.length()](StateWritten& w, const LaneView& lane) {
        if (w.segment.id == id && w.segment.position + w.segment.rows == end)
          w.value = lane.notes.at(lane.site);
      });
  rival.watches = {state};
  rival.piece = rivals.span().rows - lost;
}

}  // namespace

void propose_partial_sums(Rivals& rivals, const Call& op) {
  if (op.linear) propose_parts_of_product(rivals, op);
  if (op.value.size() == 0) return;
  if (op.is_stage() && rivals.stage(op.site).chosen > 0) propose_lost_experts(rivals, op);
  // A convolution's kernel has a row for each channel, and one tap more than the window has rows.
  for (const TensorId input : rivals.stage(op.site).inputs) {
    const StageInfo& window = rivals.of.evidence->schema.at(input);
    if (window.kind != StageKind::window || op.value.rows() != window.width() ||
        op.value.cols() != window.rows + 1)
      continue;
    for (Index tap = 0; tap <= window.rows; ++tap) {
      propose_columns(
          rivals, op.site, fmt::format("{} lacks its tap {}", describe(op.site), tap),
          Eigen::RowVectorXd::Ones(window.rows + 1) - Eigen::RowVectorXd::Unit(window.rows + 1, tap));
    }
  }
}

void propose_carries(Rivals& rivals, std::span<const Call> operations) {
  const Case& c = rivals.of;
  if (c.window.part != Window::layer || c.evidence->model.is_lazy()) return;
  const Index rows = rivals.span().rows;
  std::vector<Index> pieces{0};
  if (std::ranges::count(c.evidence->schema.layer(c.window.index), StageKind::cache, &StageInfo::kind) == 0) {
    for (Index piece = 2; piece < rows && piece <= kLargestTile; piece *= 2) pieces.push_back(piece);
  }
  const auto decay = std::ranges::find_if(operations, &Call::is_decay);
  for (const Call& op : operations) {
    if (!op.is_read || rivals.stage(op.site).kind == StageKind::cache) continue;
    if (rivals.span().first > 0) propose_reads_at_edges(rivals, op.site, rivals.span().first);
    const bool decays = decay != operations.end() && rivals.stage(op.site).kind == StageKind::accumulated;
    if (decays && rivals.is_in_target(op.site)) propose_late_decays(rivals, op.site, decay->site);
    for (const Index piece : pieces) {
      if (piece > 0) propose_reads_at_edges(rivals, op.site, piece);
      if (decays && piece > 2 && rivals.is_in_target(decay->site)) propose_any_carry(rivals, op.site, piece);
      if (decays) propose_decays_of_carry(rivals, op.site, decay->site, piece);
      if (decays) propose_decays_at_edges(rivals, decay->site, piece);
      const Index lost = piece > 0 ? rows % piece : 1;
      if (rivals.is_in_target(op.site) && pieces.size() > 1 && lost > 0 && 2 * lost <= rows)
        propose_early_store(rivals, op.site, lost);
    }
  }
}

}  // namespace firstdiff
