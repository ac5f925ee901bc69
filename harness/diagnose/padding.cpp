#include "harness/diagnose/padding.h"

#include <fmt/format.h>

#include <Eigen/Eigenvalues>
#include <algorithm>

#include "core/text.h"
#include "harness/diagnose/suspects.h"

namespace firstdiff {
namespace {

using reference::StateRead;
using reference::StateWritten;

constexpr double kMarkShare = 0.01;  // a mark leaves no more of the squared error than this, beside the noise

const Op& op_of(const Evidence& evidence, int node) {
  return evidence.trace.header().events[evidence.history()[node].event].op;
}

// As the step asks for, or as an engine would add that makes a rectangle of the batch.
Index pads_in_batch(const Evidence& evidence, int node) {
  if (evidence.history()[node].kind != Node::eval) return 0;
  const Op& op = op_of(evidence, node);
  Index width = op.padding.width;
  for (const Piece& piece : op.pieces) width = std::max<Index>(width, std::ssize(piece.tokens));
  return width - evidence.history()[node].rows();
}

// Whether the piece can have had this many pads, or if `or_more`, at least as many: in its batch, or up to a
// size that kernels like.
bool may_have(const Trial& trial, Index pads, bool or_more) {
  const Evidence& evidence = *trial.whole().evidence;
  const Index rows = evidence.history()[trial.target().node].rows();
  const auto fits = [&](Index count) { return count == pads || (or_more && count > pads); };
  if (fits(pads_in_batch(evidence, trial.target().node))) return true;
  for (Index tile = 8; tile <= kLargestTile && rows > 1 && rows % 8 != 0; tile *= 2) {
    if (fits(tile - rows % tile)) return true;
  }
  return false;
}

void shift_in_zeros(Matrix& window, Index pads) {
  const Index kept = std::max<Index>(0, window.rows() - pads);
  window.topRows(kept) = window.bottomRows(kept).eval();
  window.bottomRows(window.rows() - kept).setZero();
}

// As memory is that was never written, and no token's row.
bool is_uniform(const Eigen::ArrayXXd& row) {
  return 2 * ((row - row.mean()).abs() <= 0.05 * std::abs(row.mean())).count() > row.size();
}

bool is_left_with_noise(const NodeRows& part, const Matrix& left) {
  const double error = (part.engine() - part.exact()).squaredNorm();
  return left.squaredNorm() <= std::min(kMarkShare * error + 2 * part.variance().sum(), error / 10);
}

// No step that evaluates one token has the mistake. Such a step is never padded by itself.
bool spares_decode(const Trial& trial) {
  const Evidence& evidence = *trial.whole().evidence;
  return std::ranges::none_of(trial.whole().window.spans, [&](const Span& span) {
    return span.rows == 1 && pads_in_batch(evidence, span.node) == 0 && trial.diverges_in(span.node) == true;
  });
}

// Pads reach a real token only through a state or through attention.
bool depends_on_other_tokens(const Trial& trial) {
  const Evidence& evidence = *trial.whole().evidence;
  const StageInfo& stage = *trial.target().check.stage;
  std::vector<TensorId> sources = untapped_sources(evidence, trial.target().node, stage.id);
  sources.insert(sources.end(), stage.inputs.begin(), stage.inputs.end());
  return stage.is_state() ||
         std::ranges::any_of(sources, [&](TensorId id) { return evidence.schema.at(id).is_state(); });
}

// In one batch, the tensor is wrong in every piece that has pads and right in those that have none.
std::optional<std::string> mark_in_batch(const Trial& trial) {
  const Evidence& evidence = *trial.whole().evidence;
  const History& history = evidence.history();
  const int node = trial.target().node;
  const TensorId id = trial.target().check.stage->id;
  const Index pads = pads_in_batch(evidence, node);
  if (pads == 0 || !depends_on_other_tokens(trial)) return {};
  int unpadded = 0, earlier = 0;
  for (int other = 0; other < history.size(); ++other) {
    if (other == node || history[other].event != history[node].event || history[other].rows() == 0 ||
        !evidence.has(other, id))
      continue;
    const bool has_pads = pads_in_batch(evidence, other) > 0;
    const std::optional<bool> wrong = other < node ? false : trial.diverges_in(other);
    if (wrong != has_pads) return {};
    unpadded += has_pads ? 0 : 1;
    earlier += other < node ? 1 : 0;
  }
  // An engine that packs its batch has no pads, but may run on from one piece into the next. That spares the
  // first.
  const bool is_asked_for = op_of(evidence, node).padding.side != Padding::none;
  if (is_asked_for ? unpadded == 0 && !spares_decode(trial) : unpadded == 0 || earlier > 0) return {};
  return fmt::format("{} took in pads: it is wrong in this piece, which has {} of them, and right {}",
                     name_of(id.stage), pads,
                     unpadded > 0 ? "in the batch's longest" : "in the steps that have none");
}

// The window's real rows have moved up, and other rows have followed them; or it holds only one row,
// repeated.
std::optional<std::string> mark_in_window(const Trial& trial) {
  const NodeRows& target = trial.target();
  if (target.check.stage->kind != StageKind::window || target.rows < 2) return {};
  const Matrix engine = target.engine();
  for (Index pads = 1; pads <= target.rows; ++pads) {
    Matrix expected = engine.bottomRows(1).replicate(target.rows, 1);
    expected.topRows(target.rows - pads) = target.exact().bottomRows(target.rows - pads);
    if (pads < target.rows) expected.bottomRows(pads) = engine.bottomRows(pads);
    if (may_have(trial, pads, pads == target.rows) && !is_uniform(engine.bottomRows(1)) &&
        is_left_with_noise(target, engine - expected)) {
      return fmt::format("{} has taken in {} after the step's last token: pads on the right",
                         name_of(target.check.stage->id.stage),
                         pads == target.rows ? fmt::format("{} or more rows", pads) : counted(pads, "row"));
    }
  }
  return {};
}

// A convolution treats each channel alone. So if equal pads came before the step, one number for each channel
// accounts for all the rows that they reach.
std::optional<std::string> mark_before_convolution(const Trial& trial) {
  constexpr int kSteps = 8;
  const NodeRows& target = trial.target();
  const Schema& schema = trial.whole().evidence->schema;
  const auto inputs = target.check.stage->inputs;
  const auto found =
      std::ranges::find(inputs, StageKind::window, [&](TensorId id) { return schema.at(id).kind; });
  if (found == inputs.end() || target.check.stage->is_state() || target.rows < 2) return {};
  const StageInfo& window = schema.at(*found);
  if (window.width() != target.exact().cols() || window.rows < 2) return {};

  using Row = Eigen::Array<double, 1, Eigen::Dynamic>;
  const double size = std::sqrt(target.engine().cwiseAbs2().mean());
  for (Index pads = 1; pads <= window.rows; ++pads) {
    if (!may_have(trial, pads, pads == window.rows)) continue;
    const auto left_by = [&](const Row& pad) -> Eigen::ArrayXXd {
      return target.engine() - trial.predict([&](Site site, Rival::Subject subject) {
        auto* read = reference::as<StateRead>(subject);
        if (!read || site.stage != window.id.stage) return;
        shift_in_zeros(read->value, pads);
        read->value.bottomRows(pads).rowwise() = pad.matrix();
      });
    };
    Eigen::ArrayXXd best = target.engine() - target.exact();
    Row best_pad = Row::Zero(window.width());
    // An activation may be flat, or go back on itself, so the fit has several starts.
    for (const double start : {0.0, -3.0, 3.0, -10.0, 10.0}) {
      Row pad = Row::Constant(window.width(), start * size);
      for (int step = 0; step < kSteps; ++step) {
        const Eigen::ArrayXXd left = left_by(pad),
                              slope = (left - left_by(pad + 1e-6 * size)) / (1e-6 * size);
        const Eigen::Array<bool, 1, Eigen::Dynamic> is_better =
            left.square().colwise().sum() < best.square().colwise().sum();
        best = is_better.replicate(target.rows, 1).select(left, best);
        best_pad = is_better.select(pad, best_pad);
        const Row change = (slope * left).colwise().sum() / slope.square().colwise().sum();
        pad += change.isFinite().select(change.max(-4 * size).min(4 * size), 0);
      }
    }
    if (is_left_with_noise(target, best) && !is_uniform(best_pad)) {
      return fmt::format(
          "{} starts as if {}{} equal rows had come before the step's first token: pads on the left",
          name_of(target.check.stage->id.stage), pads, pads == window.rows ? " or more" : "");
    }
  }
  return {};
}

// Projects out the `rank` directions in which x is largest, among its rows.
Eigen::MatrixXd beyond_rank(const Eigen::MatrixXd& x, Index rank) {
  const Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver(x.transpose() * x);
  return solver.eigenvectors().leftCols(x.cols() - rank);
}

// Each further token decays a head's state, and adds a matrix of rank one.
std::optional<std::string> mark_in_scan(const Trial& trial) {
  constexpr int kSteps = 6;
  constexpr double kSlack = 0.02;  // of a fitted decay
  const NodeRows& target = trial.target();
  const StageInfo& stage = *target.check.stage;
  const Case& c = trial.first_span();
  // The step's own results are right, so whatever happened came after its last token.
  const bool has_right_results = std::ranges::any_of(c.tapped, [&](const auto& tap) {
    return std::ranges::count(c.evidence->schema.at({stage.id.layer, tap.first}).inputs, stage.id) > 0;
  });
  if (stage.kind != StageKind::accumulated || stage.row.size() != 2 || !has_right_results) return {};
  if (!may_have(trial, 1, true)) return {};
  Matrix own;  // the step's decays
  trial.predict([&](Site, Rival::Subject subject) {
    if (const auto* decay = reference::as<reference::Decay>(subject)) own = decay->value;
  });
  // A kernel that applies the last token's decay, or the whole step's, once more has no need of pads.
  const auto repeats_own = [&](const Eigen::ArrayXd& decays) {
    const auto is_near = [&](const Eigen::ArrayXd& other) {
      return 4 * ((decays - other).abs() > kSlack).count() < decays.size();
    };
    return own.cols() == decays.size() && (is_near(own.row(own.rows() - 1)) || is_near(own.colwise().prod()));
  };
  const Index keys = stage.row[0], values = stage.row[1];
  for (const Index rank : {0, 1, 2, 4, 8}) {
    if (2 * rank > std::min(keys, values) || rank >= c.evidence->history().length(target.node)) break;
    Matrix left(target.rows, stage.width());
    Eigen::ArrayXd decays(target.rows);
    for (Index head = 0; head < target.rows; ++head) {
      const Eigen::MatrixXd now = Matrix::Map(target.engine().row(head).data(), keys, values),
                            before = Matrix::Map(target.exact().row(head).data(), keys, values);
      double least = HUGE_VAL;
      for (double decay : {0.0, 0.5, 1.0}) {
        for (int step = 0; step < kSteps; ++step) {
          const Eigen::MatrixXd change = now - decay * before, right = beyond_rank(change, rank);
          if (const Matrix rest = change * right * right.transpose(); rest.squaredNorm() < least) {
            least = rest.squaredNorm();
            left.row(head) = Eigen::RowVectorXd::Map(rest.data(), rest.size());
            decays[head] = decay;
          }
          const Eigen::MatrixXd down = beyond_rank(change.transpose(), rank).transpose(),
                                old = down * before * right;
          if (!(old.squaredNorm() > 0)) break;
          decay = std::clamp(old.cwiseProduct(down * now * right).sum() / old.squaredNorm(), 0.0, 2.0);
        }
      }
    }
    if (is_left_with_noise(target, left) && repeats_own(decays)) return {};
    // A state that lacks its last tokens has the same form, with decays over 1.
    if (is_left_with_noise(target, left) && 2 * (decays < 1 - kSlack).count() >= target.rows &&
        8 * (decays > 1 + kSlack).count() <= target.rows) {
      return fmt::format(
          "{} has gone on after the step's last token: it has decayed{}, as pads on the right would make it",
          name_of(stage.id.stage), rank > 0 ? " and taken further updates" : "");
    }
  }
  return {};
}

}  // namespace

void propose_pads(Rivals& rivals, Site state) {
  const Evidence& evidence = *rivals.of.evidence;
  const StageInfo& stage = rivals.stage(state);
  const Node& node = rivals.history()[rivals.target.node];
  const std::string name = describe(state);
  if (const Index pads = pads_in_batch(evidence, rivals.target.node); pads > 0) {
    const Padding::Side side = op_of(evidence, rivals.target.node).padding.side;
    if (stage.kind == StageKind::window && side != Padding::left) {
      rivals.add<StateWritten>(
          Cause::padding, state,
          fmt::format("{} has taken in the {} on the right", name, counted(pads, "zero pad")),
          [&evidence](StateWritten& w) { shift_in_zeros(w.value, pads_in_batch(evidence, w.segment.id)); });
    }
    if (stage.kind == StageKind::window && side != Padding::right) {
      rivals.add<StateRead>(
          Cause::padding, state,
          fmt::format("{} has taken in the {} on the left", name, counted(pads, "zero pad")),
          [&evidence](StateRead& r) { shift_in_zeros(r.value, pads_in_batch(evidence, r.segment.id)); });
    }
    if (stage.kind == StageKind::cache) {
      rivals.add<reference::Mask>(
          Cause::padding, std::nullopt, fmt::format("attention also sees {} empty rows of pads", pads),
          [&evidence](reference::Mask& m) { m.padding = pads_in_batch(evidence, m.segment.id); });
    }
    return;
  }
  // An engine may fill a prompt up to a size of its own. With no real row left, a window that was never
  // written would look the same.
  for (Index tile = 8; tile <= kLargestTile && stage.kind == StageKind::window && node.rows() > 1;
       tile *= 2) {
    const auto pads_of = [tile](Index rows) { return rows > 1 ? (tile - rows % tile) % tile : 0; };
    if (pads_of(node.rows()) == 0 || pads_of(node.rows()) >= stage.rows) continue;
    rivals.add<StateWritten>(
        Cause::padding, state,
        fmt::format("{} has taken in the zero pads that fill the step up to a multiple of {}", name, tile),
        [pads_of](StateWritten& w) { shift_in_zeros(w.value, pads_of(w.segment.rows)); });
  }
}

bool lies_in_the_pads(const Trial& trial, Cause seeming) {
  const Op& op = op_of(*trial.whole().evidence, trial.target().node);
  if (op.pieces.size() < 2 || !mark_in_batch(trial)) return false;
  // Two windows that are full of pads are equal, and the state of an unpadded piece was written.
  return op.padding.side != Padding::none || seeming == Cause::state_not_written ||
         (seeming == Cause::state_leaked && mark_in_window(trial));
}

std::optional<Diagnosis> padding_by_its_marks(const Trial& trial) {
  const Evidence& evidence = *trial.whole().evidence;
  const int node = trial.target().node;
  if (evidence.history()[node].kind != Node::eval) return {};
  for (const auto mark : {mark_in_window, mark_before_convolution, mark_in_scan}) {
    if (auto message = mark(trial); message && spares_decode(trial))
      return Diagnosis{Cause::padding, *std::move(message)};
  }
  const auto message = mark_in_batch(trial);
  return message ? std::optional(Diagnosis{Cause::padding, *message}) : std::nullopt;
}

}  // namespace firstdiff
