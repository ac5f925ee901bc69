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

void clip(Matrix& x, double limit) { x = x.cwiseMax(-limit).cwiseMin(limit); }

void clip_blocks(Matrix& x, Index block, double share) {
  for (auto row : x.rowwise()) {
    for (Index first = 0; first < row.size(); first += block) {
      auto run = row.segment(first, std::min(block, row.size() - first));
      const double limit = share * run.cwiseAbs().maxCoeff();
      run = run.cwiseMax(-limit).cwiseMin(limit);
    }
  }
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
    rivals.add<Product>(wrong.cause, site,
                        fmt::format("the {} weights of {} are read {}", form.name, describe(site), wrong.how),
                        edit);
    if (together && is_first) rivals.add<Product>(wrong.cause, std::nullopt, all + wrong.how, edit);
  }
}

// A fixed scale that is too small clips the largest inputs. The factor is by how much they are too large.
void propose_clipped_input(Rivals& rivals, Site site, const Product& product) {
  const double largest = product.input.size() > 0 ? product.input.cwiseAbs().maxCoeff() : 0;
  const std::string subject = fmt::format("the input of {} saturates", describe(site));
  Rival& fixed = rivals.all.emplace_back(Rival{Cause::saturation, site, subject});
  fixed.fitted = true;
  fixed.apply = [largest](Rival::Subject edited, const LaneView&, double factor) {
    if (auto* p = reference::as<Product>(edited); p && factor > 0) clip(p->input, largest / factor);
  };
  fixed.tell = [=](double factor) {
    return fmt::format("{}: it reaches {:.3g}, and is clipped at about {:.3g}", subject, largest,
                       largest / factor);
  };
  const auto& format = rivals.of.arithmetics.of(site.stage).matmul_input;
  if (!format || format->block == 0) return;
  for (const double share : kClippedShares) {
    rivals.add<Product>(
        Cause::saturation, site,
        fmt::format("{}: it is clipped at {:.3g} of the largest value under each scale", subject, share),
        [share, block = format->block](Product& p) { clip_blocks(p.input, block, share); });
  }
}

// `rows` picks those that are misread.
template <class Access, class Rows>
void propose_misread_cache(Rivals& rivals, Site site, const Quantiser& quantiser, const char* verb,
                           Rows rows) {
  if (quantiser.rotation > 1) return;  // the tap does not show the blocks
  const TensorView example = quantised_view(quantiser, Matrix::Zero(1, rivals.stage(site).width()));
  for (const Misreading& wrong : misreadings_of(*example.quantisation())) {
    rivals.add<Access>(
        wrong.cause, site,
        fmt::format("the {} values of {} are {} {}", quantiser.name, describe(site), verb, wrong.how),
        [view = wrong.view, quantiser, rows](Access& access) {
          const Index count = rows(access);
          const Matrix seen =
              reference::to_matrix(view(quantised_view(quantiser, access.value)), access.value.cols());
          access.value.bottomRows(count) = seen.bottomRows(count);
        });
  }
}

// The factor may come before the quantiser or after it.
void propose_scaled_cache(Rivals& rivals, Site site, const Quantiser& quantiser) {
  const NodeRows& target = rivals.target;
  const Index fresh = std::min<Index>(target.rows, rivals.of.evidence->history()[target.node].rows());
  const Matrix engine = target.engine().bottomRows(fresh), source = target.check.replayed().bottomRows(fresh);
  for (const bool after : {true, false}) {
    const Matrix right = after ? quantised(quantiser, source) : source;
    double factor = engine.cwiseProduct(right).sum() / right.squaredNorm();
    if (!after && fresh > 0) {
      // The quantiser's error blurs least squares. But each value bounds the factor on both sides.
      Matrix reach;
      nearest_quantised(quantiser, rivals.of.arithmetics.of(site.stage).type, engine, engine, reach);
      const Eigen::ArrayXXd ratio = engine.array() / source.array(),
                            slack = reach.array() / source.array().abs();
      const auto known =
          source.array() != 0 && engine.array().abs() < engine.cwiseAbs().maxCoeff();  // not clipped
      const double least = known.select(ratio - slack, -HUGE_VAL).maxCoeff(),
                   most = known.select(ratio + slack, HUGE_VAL).minCoeff();
      if (least <= most) factor = (least + most) / 2;
    }
    // A factor within a rounding of 1 would only be hiding one stray value.
    if (!(std::abs(factor) > kLeastCacheFactor && std::abs(factor - 1) > roundoff(DType::bf16).u)) continue;
    rivals.add<StateWritten>(
        Cause::scale, site,
        fmt::format("{}, as it is stored, is off by a constant factor: scale {:.3g}", describe(site), factor),
        [=](StateWritten& w) {
          auto rows = w.value.bottomRows(w.segment.rows);
          rows = factor * (after ? quantised(quantiser, rows) : Matrix(rows));
        });
  }
}

void propose_clipped_cache(Rivals& rivals, Site site, const Quantiser& quantiser) {
  const auto add = [&](const std::string& where, const auto& change) -> Rival& {
    return rivals.add<StateWritten>(Cause::saturation, site,
                                    fmt::format("{} saturates: it is clipped at {}", describe(site), where),
                                    [change](StateWritten& w) {
                                      Matrix rows = w.value.bottomRows(w.segment.rows);
                                      change(rows);
                                      w.value.bottomRows(rows.rows()) = rows;
                                    });
  };
  for (const double share : kClippedShares) {
    if (quantiser.scales.empty()) {
      add(fmt::format("{:.3g} of the largest value under each scale", share),
          [share, quantiser](Matrix& rows) {
            rows = quantised(quantiser, rows);
            clip_blocks(rows, quantiser.block, share);
          });
    }
  }
  const NodeRows& target = rivals.target;
  const Index fresh = std::min<Index>(target.rows, rivals.of.evidence->history()[target.node].rows());
  if (target.check.stage != &rivals.stage(site) || fresh == 0) return;
  const double limit = target.engine().bottomRows(fresh).cwiseAbs().maxCoeff();
  const double largest = target.check.replayed().bottomRows(fresh).cwiseAbs().maxCoeff();
  if (!(limit > 0 && limit < largest)) return;
  const std::string where = fmt::format("{:.4g}, while its values reach {:.4g}", limit, largest);
  add(where, [limit](Matrix& rows) { clip(rows, limit); });
  // Under another scale, the largest value may merely have been rounded down.
  if (quantiser.rule != Quantiser::float8 || limit > (1 - 2 * float8_of(quantiser).u) * largest) return;
  const double scale = limit / float8_of(quantiser).largest;
  add(fmt::format("{}, as with a scale of {:.4g}", where, scale), [](Matrix&) {}).declare =
      [scale](Arithmetic& arithmetic) { arithmetic.cache.value().scales = {scale}; };
}

}  // namespace

void propose(Rivals& rivals, Site site, const Lookup& lookup) {
  const Quantisation* form = lookup.table.quantisation();
  if (!form) return;
  for (const Misreading& wrong : misreadings_of(*form)) {
    rivals.add<Lookup>(wrong.cause, site,
                       fmt::format("the {} weights of {} are read {}", form->name, describe(site), wrong.how),
                       [view = wrong.view](Lookup& l) { l.table = view(l.table); });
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
  propose_misread_cache<StateRead>(rivals, site, *quantiser, "read",
                                   [](const StateRead& r) { return r.value.rows(); });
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
  const auto& quantiser = rivals.of.arithmetics.of(site.stage).cache;
  if (!quantiser) return;
  const bool is_target = rivals.target.check.stage == &rivals.stage(site);
  if (is_target) {
    propose_scaled_cache(rivals, site, *quantiser);
    propose_misread_cache<StateWritten>(rivals, site, *quantiser, "stored or read",
                                        [](const StateWritten& w) { return w.segment.rows; });
  }
  if (is_target || !rivals.of.evidence->has(rivals.target.node, rivals.stage(site).id))
    propose_clipped_cache(rivals, site, *quantiser);
}

}  // namespace firstdiff
