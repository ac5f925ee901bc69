// Each layer is judged from the engine's own input, so a bug shows in the layers that have it. Weights that
// are not the model's show in all of them. But so does a bug in the one kernel that multiplies them, and it
// takes a further sign to tell the two apart.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/text.h"
#include "harness/diagnose/diagnose.h"
#include "harness/diagnose/trial.h"
#include "harness/judge/quantiser.h"

namespace firstdiff {
namespace {

constexpr double kMostUnforetold = 0.25;  // of the squared error, if a quantiser's replay is to explain it

// Weights as an engine would have them that quantises each row to the nearest levels. A quantiser with a
// fixed scale gets the one that suits the whole matrix.
class Requantised : public Codec {
 public:
  Requantised(TensorView source, Quantiser quantiser)
      : source_(std::move(source)), quantiser_(std::move(quantiser)) {
    if (quantiser_.scales.empty()) return;
    Eigen::RowVectorXd row(source_.shape.back());
    double largest = 0;
    for (int64_t line = 0; line < source_.rows(); ++line) {
      source_.decode(line, 0, reference::elements(row));
      largest = std::max(largest, row.cwiseAbs().maxCoeff());
    }
    quantiser_.scales = {largest / float8_of(quantiser_).largest};
  }

  void decode(int64_t line, int64_t first, std::span<double> out) const override {
    const bool whole_blocks = first % quantiser_.block == 0 && std::ssize(out) % quantiser_.block == 0;
    Matrix row(1, whole_blocks ? std::ssize(out) : source_.shape.back());
    source_.decode(line, whole_blocks ? first : 0, reference::elements(row));
    row = quantised(quantiser_, std::move(row));
    std::copy_n(row.data() + (whole_blocks ? 0 : first), out.size(), out.begin());
  }

 private:
  TensorView source_;
  Quantiser quantiser_;
};

TensorView* weights_in(Rival::Subject subject) {
  if (auto* product = reference::as<reference::Product>(subject)) return &product->linear.weight;
  auto* lookup = reference::as<reference::Lookup>(subject);
  return lookup ? &lookup->table : nullptr;
}

std::optional<std::string> quantiser_of_weights(const Trial& trial, const Case& c) {
  std::vector<Quantiser> all{quantiser_for({NumberFormat::e4m3, NumberFormat::kWholeRow}),
                             quantiser_for({NumberFormat::int8, NumberFormat::kWholeRow})};
  for (const char* name : {"q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "affine4:64", "affine8:64", "affine4:32",
                           "affine6:64", "affine3:64"})
    all.push_back(Quantiser::parse(name).value());
  all.push_back(
      {"fp8_e4m3 with one scale for each tensor", Quantiser::float8, 3, NumberFormat::kWholeRow, {1}});
  const Stage target = trial.target().check.stage->id.stage;
  for (const Quantiser& quantiser : all) {
    poll_interrupt();
    const double left = trial.misfit_of([&](Site site, Rival::Subject subject) {
      TensorView* weights = weights_in(subject);
      if (weights && (site.stage == target || !site.part.empty() || !c.tapped.contains(site.stage)))
        *weights = {DType::f64, weights->shape, {}, std::make_shared<Requantised>(*weights, quantiser)};
    });
    if (left < kMostUnforetold) return quantiser.name;
  }
  return {};
}

// Whether the engine's embedding is what the model's quantised one may have been made from: each value within
// a step or so of ours, and not on our grid, where a wrong code would leave it.
bool is_source_of_embedding(const Trial& trial, const Case& c, const TensorView& table) {
  const Quantisation& form = *table.quantisation();
  const Tokens tokens = trial.first_span().window.tokens(c.evidence->history());
  const NodeRows& target = trial.target();
  if (table.shape.back() != target.engine().cols()) return false;
  double widest = 0;
  for (size_t i = 1; i < form.levels.size(); ++i)
    widest = std::max(widest, form.levels[i] - form.levels[i - 1]);
  std::vector<QuantisedValue> parts(table.shape.back());
  Index near = 0, between = 0;
  double lean = 0;
  for (Index t = 0; t < target.rows; ++t) {
    table.take_apart(tokens[t], 0, parts);
    const std::vector<double> plain = table.slice_rows(tokens[t], 1).values();
    const double factor =
        target.exact().row(t).norm() / Eigen::RowVectorXd::Map(plain.data(), std::ssize(plain)).norm();
    for (Index i = 0; i < std::ssize(parts); ++i) {
      const double steps =
          (target.engine()(t, i) - target.exact()(t, i)) / (factor * parts[i].scale * widest);
      near += std::abs(steps) <= 1;
      between += std::abs(steps) > 0.02 && std::abs(steps) < 0.45;
      lean += std::abs(steps) <= 1 ? steps : 0;
    }
  }
  const Index all = target.engine().size();
  return near > 0.98 * all && 2 * between > all && std::abs(lean) < 0.1 * all;
}

// Whether each row of the engine's embedding is a changed copy of ours, or all are of the same size and
// unrelated to any of ours. A tap that was taken from the wrong place is neither.
bool is_another_embedding(const NodeRows& target) {
  const Eigen::ArrayXd sizes = target.exact().rowwise().norm();
  const Eigen::ArrayXd errors = (target.engine() - target.exact()).rowwise().norm().array() / sizes;
  if ((errors > 0 && errors < 0.5).all()) return true;
  const Matrix cosines =
      target.engine().rowwise().normalized() * target.exact().rowwise().normalized().transpose();
  const double ratio = target.engine().norm() / target.exact().norm();
  const double chance = 3 / std::sqrt(static_cast<double>(target.engine().size()));
  return (cosines.array().abs() < 0.9).all() && std::abs(cosines.diagonal().mean()) < chance &&
         ratio > 2.0 / 3 && ratio < 1.5;
}

}  // namespace

void suspect_other_weights(const Case& c, const Comparison& first, Diagnosis& diagnosis) {
  if (first.test != Comparison::noise) return;
  const Trial trial(c, first.id);
  std::optional<TensorView> own;  // the weights that make the diverging tensor
  bool any_quantised = false;
  trial.misfit_of([&](Site site, Rival::Subject subject) {
    const TensorView* weights = weights_in(subject);
    if (weights && site.stage == first.id.stage) own = *weights;
    any_quantised |= weights && weights->quantisation();
  });
  const auto conclude = [&](const std::string& why) {
    diagnosis.cause = Cause::wrong_weight;
    diagnosis.message = fmt::format(
        "the engine has other weights than {}: {}. Give --model the checkpoint that the engine loads; "
        "`firstdiff weights` compares the two",
        c.evidence->model.path.filename().string(), why);
  };
  const std::string share = percent(first.errors.relative_l2());
  const bool is_embedding = first.id.stage == Stage::embed;
  if (const auto name = any_quantised ? std::nullopt : quantiser_of_weights(trial, c)) {
    conclude(fmt::format("they are these, quantised as {}", *name));
  } else if (is_embedding && own &&
             (any_quantised ? is_source_of_embedding(trial, c, *own)
                            : is_another_embedding(trial.target()))) {
    conclude(fmt::format("the embedding is off by {}, and every layer diverges too", share));
  } else if (own && !is_embedding) {
    diagnosis.candidates = {Cause::wrong_weight};
    diagnosis.message += fmt::format(
        "; it is off by {}, and every layer diverges, so the engine either has other weights for it than "
        "--model or misreads them, as with a wrong stride",
        share);
  }
}

}  // namespace firstdiff
