// Rivals for quantised weights, inputs and caches: one that is unpacked wrongly, or clipped.
#include <fmt/format.h>

#include "harness/diagnose/misreadings.h"
#include "harness/diagnose/rival.h"
#include "harness/judge/quantiser.h"

namespace firstdiff {
namespace {

using reference::Lookup;
using reference::Product;
using reference::StateRead;
using reference::StateWritten;

// Where a quantiser that scales for one type clamps for another: e4m3's two kinds, and int8 with a bit less.
constexpr double kClippedShares[]{240.0 / 448, 0.5};

constexpr double kLeastCacheFactor = 1e-4;  // under it, the rows are simply missing

bool has_form(const TensorView& matrix, const std::string& name) {
  return matrix.quantisation() && matrix.quantisation()->name == name;
}

Matrix clipped(const Matrix& x, double limit) { return x.cwiseMax(-limit).cwiseMin(limit); }

Matrix clipped_blocks(Matrix x, Index block, double share) {
  for (auto row : x.rowwise()) {
    for (Index first = 0; first < row.size(); first += block) {
      auto run = row.segment(first, std::min(block, row.size() - first));
      run = clipped(run, share * run.cwiseAbs().maxCoeff());
    }
  }
  return x;
}

// One kernel serves all the products of a format. So where several lie between two taps, they are also tried
// together.
void propose_misread_weights(Rivals& rivals, Site site, const Quantisation& form) {
  const std::string all = fmt::format("all {} weights are read ", form.name);
  const bool together = !rivals.of.tapped.contains(site.stage) || !site.part.empty();
  const bool is_first =
      std::ranges::none_of(rivals.all, [&](const Rival& r) { return r.message.starts_with(all); });
  for (const Misreading& wrong : misreadings_of(form)) {
    const auto edit = [view = wrong.view, name = form.name](Product& p) {
      if (has_form(p.linear.weight, name)) p.linear.weight = view(p.linear.weight);
    };
    rivals
        .add<Product>(wrong.cause, site,
                      fmt::format("the {} weights of {} are read {}", form.name, describe(site), wrong.how),
                      edit)
        .alone = true;
    if (together && is_first)
      rivals.add<Product>(wrong.cause, std::nullopt, all + wrong.how, edit).alone = true;
  }
}

// A fixed scale that is too small clips the largest inputs. The factor is by how much they are too large.
void propose_clipped_input(Rivals& rivals, Site site, const Product& product) {
  const double largest = product.input.size() > 0 ? product.input.cwiseAbs().maxCoeff() : 0;
  const std::string subject = fmt::format("the input of {} saturates", describe(site));
  Rival& fixed = rivals.all.emplace_back(Rival{Cause::saturation, site, subject});
  fixed.fitted = true;
  fixed.apply = [largest](Rival::Subject edited, const LaneView&, double factor) {
    if (auto* p = reference::as<Product>(edited); p && factor > 0)
      p->input = clipped(p->input, largest / factor);
  };
  // A clip that reaches only one value would fit any error that makes that value smaller.
  const double second =
      product.input.size() > 0
          ? (product.input.array().abs() < largest).select(product.input.array().abs(), 0).maxCoeff()
          : 0;
  fixed.tell = [=](double factor) -> std::string {
    if (largest / factor >= second) return {};
    return fmt::format("{}: it reaches {:.3g}, and is clipped at about {:.3g}", subject, largest,
                       largest / factor);
  };
  const auto& format = rivals.of.arithmetics.of(site.stage).matmul_input;
  if (!format || format->block == 0) return;
  for (const double share : kClippedShares) {
    rivals.add<Product>(
        Cause::saturation, site,
        fmt::format("{}: it is clipped at {:.3g} of the largest value under each scale", subject, share),
        [share, block = format->block](Product& p) { p.input = clipped_blocks(p.input, block, share); });
  }
}

// Collects rivals for how a step's rows went into a quantised cache.
class CacheRivals {
 public:
  using Change = std::function<Matrix(const Matrix& rows)>;

  CacheRivals(Rivals& rivals, Site site)
      : rivals_(rivals),
        site_(site),
        arithmetic_(rivals.of.arithmetics.of(site.stage)),
        quantiser_(arithmetic_.cache.value()) {
    const NodeRows& target = rivals.target;
    if (target.check.stage != &rivals.stage(site)) return;
    const Index fresh = std::min<Index>(target.rows, rivals.of.evidence->history()[target.node].rows());
    engine_ = target.engine().bottomRows(fresh);
    source_ = target.check.replayed().bottomRows(fresh);
  }

  void propose_misread() {
    if (quantiser_.rotation > 1 || engine_.size() == 0) return;  // a rotated tap does not show the blocks
    const TensorView example = quantised_view(quantiser_, source_);
    for (const Misreading& wrong : misreadings_of(*example.quantisation())) {
      // A scale may be taken from an old row, so this one needs the whole cache.
      const auto seen = [view = wrong.view, quantiser = quantiser_](const Matrix& cache) {
        return reference::to_matrix(view(quantised_view(quantiser, cache)), cache.cols());
      };
      rivals_.add<StateWritten>(wrong.cause, site_,
                                fmt::format("the {} values of {} are stored or read {}", quantiser_.name,
                                            describe(site_), wrong.how),
                                [seen](StateWritten& w) {
                                  w.value.bottomRows(w.segment.rows) =
                                      seen(w.value).bottomRows(w.segment.rows);
                                });
    }
  }

  // The factor may come after the quantiser or before it.
  void propose_scaled() {
    if (engine_.size() == 0) return;
    const auto add_factor = [&](double factor, const Change& change) {
      if (std::abs(factor) > kLeastCacheFactor)
        add(Cause::scale,
            fmt::format("{}, as it is stored, is off by a constant factor: scale {:.3g}", describe(site_),
                        factor),
            change);
    };
    const Matrix right = quantised(quantiser_, source_);
    const double after = engine_.cwiseProduct(right).sum() / right.squaredNorm(), before = factor_before();
    add_factor(after, [after, quantiser = quantiser_](const Matrix& rows) {
      return Matrix(after * quantised(quantiser, rows));
    });
    add_factor(before, [before](const Matrix& rows) { return Matrix(before * rows); });
  }

  void propose_clipped() {
    const auto message = [&](const std::string& where) {
      return fmt::format("{} saturates: it is clipped at {}", describe(site_), where);
    };
    for (const double share : kClippedShares) {
      if (!quantiser_.scales.empty()) break;
      add(Cause::saturation, message(fmt::format("{:.3g} of the largest value under each scale", share)),
          [share, quantiser = quantiser_](const Matrix& rows) {
            return clipped_blocks(quantised(quantiser, rows), quantiser.block, share);
          });
    }
    if (engine_.size() == 0) return;
    const double limit = engine_.cwiseAbs().maxCoeff(), largest = source_.cwiseAbs().maxCoeff();
    if (!(limit > 0 && limit < largest)) return;
    const std::string where = fmt::format("{:.4g}, while its values reach {:.4g}", limit, largest);
    add(Cause::saturation, message(where), [limit](const Matrix& rows) { return clipped(rows, limit); });
    // Under another scale, the largest value may merely have been rounded down.
    if (quantiser_.rule != Quantiser::float8 || limit > (1 - 2 * float8_of(quantiser_).u) * largest) return;
    Quantiser other = quantiser_;
    other.scales = {limit / float8_of(quantiser_).largest};
    rivals_
        .add<StateWritten>(Cause::saturation, site_,
                           message(fmt::format("{}, as with a scale of {:.4g}", where, other.scales[0])),
                           [](StateWritten&) {})
        .declare = [other](Arithmetic& arithmetic) { arithmetic.cache = other; };
  }

 private:
  void add(Cause cause, std::string message, const Change& change) {
    rivals_.add<StateWritten>(cause, site_, std::move(message), [change](StateWritten& w) {
      w.value.bottomRows(w.segment.rows) = change(w.value.bottomRows(w.segment.rows));
    });
  }

  // The quantiser's error blurs least squares. But each value that is not clipped bounds the factor on both
  // sides.
  double factor_before() const {
    Matrix reach;
    nearest_quantised(quantiser_, arithmetic_.type, engine_, engine_, reach);
    const Eigen::ArrayXXd ratio = engine_.array() / source_.array(),
                          slack = reach.array() / source_.array().abs();
    const reference::Flags known =
        source_.array() != 0 && engine_.array().abs() < engine_.cwiseAbs().maxCoeff();
    const double least = known.select(ratio - slack, -HUGE_VAL).maxCoeff(),
                 most = known.select(ratio + slack, HUGE_VAL).minCoeff();
    return least <= most ? (least + most) / 2 : engine_.cwiseProduct(source_).sum() / source_.squaredNorm();
  }

  Rivals& rivals_;
  Site site_;
  const Arithmetic& arithmetic_;
  const Quantiser& quantiser_;
  Matrix engine_, source_;  // the step's rows, if this cache is the diverging tensor
};

void propose_misread_cache(Rivals& rivals, Site site, const Quantiser& quantiser) {
  if (quantiser.rotation > 1) return;
  const TensorView example = quantised_view(quantiser, Matrix::Zero(1, rivals.stage(site).width()));
  for (const Misreading& wrong : misreadings_of(*example.quantisation())) {
    rivals.add<StateRead>(
        wrong.cause, site,
        fmt::format("the {} values of {} are read {}", quantiser.name, describe(site), wrong.how),
        [view = wrong.view, quantiser](StateRead& r) {
          r.value = reference::to_matrix(view(quantised_view(quantiser, r.value)), r.value.cols());
        });
  }
}

}  // namespace

void propose(Rivals& rivals, Site site, const Lookup& lookup) {
  const Quantisation* form = lookup.table.quantisation();
  if (!form) return;
  for (const Misreading& wrong : misreadings_of(*form)) {
    rivals
        .add<Lookup>(wrong.cause, site,
                     fmt::format("the {} weights of {} are read {}", form->name, describe(site), wrong.how),
                     [view = wrong.view](Lookup& l) { l.table = view(l.table); })
        .alone = true;
  }
}

void propose_quantised(Rivals& rivals, Site site, const Product& product) {
  const Quantisation* form = product.linear.weight.quantisation();
  const auto& input = rivals.of.arithmetics.of(site.stage).matmul_input;
  if (form) propose_misread_weights(rivals, site, *form);
  if (form || (input && input->block > 0)) propose_clipped_input(rivals, site, product);
}

void propose_quantised(Rivals& rivals, Site site, const StateRead&) {
  const auto& quantiser = rivals.of.arithmetics.of(site.stage).cache;
  if (!quantiser || rivals.target.check.stage->is_state()) return;
  propose_misread_cache(rivals, site, *quantiser);
  const std::string fresh = fmt::format(
      "the step attends to its own keys and values as they were {} quantising; if that is meant, "
      R"(add "kv_fresh": "{}" to the engine's precision)",
      quantiser->fresh_exact ? "after" : "before", quantiser->fresh_exact ? "quantised" : "unquantised");
  if (std::ranges::count(rivals.all, fresh, &Rival::message) > 0) return;
  rivals.add<StateRead>(Cause::precision, std::nullopt, fresh, [](StateRead&) {}).declare =
      [](Arithmetic& arithmetic) {
        if (arithmetic.cache) arithmetic.cache->fresh_exact = !arithmetic.cache->fresh_exact;
      };
}

void propose_quantised(Rivals& rivals, Site site, const StateWritten&) {
  const StageInfo& stage = rivals.stage(site);
  const bool is_replaced =
      rivals.target.check.stage != &stage && rivals.of.evidence->has(rivals.target.node, stage.id);
  if (!rivals.of.arithmetics.of(site.stage).cache || is_replaced) return;
  CacheRivals cache(rivals, site);
  cache.propose_scaled();
  cache.propose_misread();
  cache.propose_clipped();
}

}  // namespace firstdiff
