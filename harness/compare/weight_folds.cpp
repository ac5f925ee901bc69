#include "harness/compare/weight_folds.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/interrupt.h"

namespace firstdiff {
namespace {

using Factor = Rescaling::Factor;
using Factors = Rescaling::Factors;
using WeightNames = std::vector<std::string>;

constexpr int64_t kMostFittedRows = 4096;  // enough for a column's factor

// A tensor whose channels go straight into some matrices, so that a scale can move between them.
struct Junction {
  std::string maker;  // these lack ".weight"
  WeightNames readers;
  bool is_norm = true;
  std::string transposed_reader;  // whose rows are the channels, once for each head
  HeadMap heads{1, 1};            // each of the maker's heads may serve several of the readers'
};

// Lists the junctions of one layer. Names that the model lacks are dropped later.
class Junctions {
 public:
  Junctions(const Model& model, int index)
      : model_(model), index_(index), prefix_(fmt::format("layers.{}.", index)) {
    if (index == kNoLayer) {
      all.push_back({"final_norm", {"head"}});
      return;
    }
    for (const Sublayer& sublayer : model.layers.at(index).sublayers) {
      if (!sublayer.shares_input) finish_norm();
      if (sublayer.before) norm_ = {prefix_ + (sublayer.kind == Sublayer::mixer ? "mixer_norm" : "mlp_norm")};
      for (const Branch& branch : sublayer.branches) {
        is_linear_ = is_linear_ && !branch.before;
        std::visit([&](const auto& operation) { add(operation); }, branch.operation);
      }
    }
    finish_norm();
    all.insert(all.end(), inner_.begin(), inner_.end());
  }

  std::vector<Junction> all;  // the norms first, since their scales are known exactly

 private:
  void finish_norm() {
    if (is_linear_ && !norm_.maker.empty()) all.push_back(norm_);
    norm_ = {};
    is_linear_ = true;
  }

  void reads(const std::string& operation, const WeightNames& names) {
    for (const std::string& name : names)
      norm_.readers.push_back(fmt::format("{}{}{}", prefix_, operation, name));
  }

  void add(const Attention& op) {
    reads("attention.", {"q", "k", "v", "gate"});
    const bool lends = std::ranges::any_of(model_.layers, [&](const Layer& layer) {
      const auto* other = layer.find<Attention>();
      return other && other->lender == index_;
    });
    if (!op.v_norm && !lends)
      inner_.push_back(
          {prefix_ + "attention.v", {prefix_ + "attention.out"}, false, "", {op.map.heads, op.map.sources}});
  }

  void add(const LatentAttention& op) {
    const std::string own = prefix_ + "attention.";
    reads("attention.", {op.q_down ? "q_down" : "q", "kv_down"});
    all.push_back({own + "q_norm", {own + "q"}});
    all.push_back({own + "kv_norm", {own + "v"}, true, own + "k.weight"});
    inner_.push_back({own + "v", {own + "out"}, false});
  }

  void add(const GatedDeltaNet& op) {
    reads("delta_net.", {"qkv", "q", "k", "v", "b", op.z_down ? "z_down" : "z", op.a_down ? "a_down" : "a"});
  }

  void add(const ShortConv& /*op*/) { reads("short_conv.", {"in"}); }
  void add(const Mamba1& /*op*/) { reads("mamba.", {"z", "conv_in"}); }
  void add(const Mamba2& /*op*/) { reads("mamba2.", {"z", "conv_in", "dt"}); }

  // The activation is not linear, so only the product with a gate lets a scale through.
  void add_mlp(const Mlp& op, const std::string& name, bool reads_norm) {
    if (reads_norm) reads(name, {"gate", "up"});
    if (op.gate && !op.clamped) inner_.push_back({prefix_ + name + "up", {prefix_ + name + "down"}, false});
  }

  void add(const Mlp& op) { add_mlp(op, "mlp.", true); }

  void add(const Experts& op) {
    is_linear_ = is_linear_ && !op.router_norm && !op.input_norm;
    reads("experts.", {"router", "shared_gate", "latent_in"});
    for (size_t e = 0; e < op.routed.size(); ++e)
      add_mlp(op.routed[e], fmt::format("experts.{}.", e), !op.latent_in);
    if (op.shared) add_mlp(*op.shared, "experts.shared.", true);
  }

  template <class Other>
  void add(const Other& /*op*/) {
    is_linear_ = false;
  }

  const Model& model_;
  int index_;
  std::string prefix_;
  Junction norm_;
  bool is_linear_ = true;  // only matrices take what `norm_` gives
  std::vector<Junction> inner_;
};

bool is_known(const Factor& factor) { return factor.value > 0 && factor.uncertainty < 0.5; }
bool is_changed(const Factor& factor) {
  return is_known(factor) && std::abs(std::log(factor.value)) > factor.uncertainty;
}

// Several estimates of one factor, each weighted by its precision.
struct Pooled {
  double logs = 0, weights = 0, least_uncertainty = INFINITY;

  void add(const Factor& factor) {
    if (!is_known(factor)) return;
    const double weight = 1 / (factor.uncertainty * factor.uncertainty);
    logs += weight * std::log(factor.value);
    weights += weight;
    least_uncertainty = std::min(least_uncertainty, factor.uncertainty);
  }
  // The estimates may share a bias, so together they count as no surer than the best.
  Factor factor() const { return {weights > 0 ? std::exp(logs / weights) : 1, least_uncertainty}; }
};

Factors inverse_of(Factors factors) {
  for (Factor& factor : factors) factor.value = 1 / factor.value;
  return factors;
}

// Of a norm: what rounding leaves of the ratio of two vectors.
Factors element_factors(const Weight& source, const Weight& converted) {
  std::vector<double> a = source.values(0, source.rows()), b = converted.values(0, source.rows());
  std::vector<double> a_steps(a.size()), b_steps(a.size());
  StorageError(source).steps(a, a, a_steps);
  StorageError(converted).steps(b, b, b_steps);
  Factors factors(a.size());
  for (size_t i = 0; i < a.size(); ++i) {
    // The scaling itself may have been done in the narrower type, on both sides.
    const double roundoff = a_steps[i] / std::abs(a[i]) + b_steps[i] / std::abs(b[i]);
    factors[i] = a[i] * b[i] > 0 ? Factor{b[i] / a[i], 2 * roundoff} : Factor{1, INFINITY};
  }
  return factors;
}

class FoldFinder {
 public:
  FoldFinder(const WeightsByName& source, const WeightsByName& converted)
      : source_(source), converted_(converted) {}

  void add(Junction junction) {
    const std::string maker = junction.maker + ".weight";
    for (std::string& reader : junction.readers) reader += ".weight";
    std::erase_if(junction.readers, [&](const std::string& name) { return !has(name); });
    if (!has(maker) || junction.readers.empty()) return;
    const int64_t channels = source_.at(maker)->rows(), head = channels / junction.heads.sources;
    const int64_t width = head * junction.heads.heads;
    const auto channel_of = [&](int64_t column) {
      return junction.heads.source(static_cast<int>(column / head)) * head + column % head;
    };
    if (std::ranges::any_of(junction.readers,
                            [&](const auto& name) { return columns_of(*source_.at(name)) != width; }))
      return;

    const Factors made =
        inverse_of(junction.is_norm ? element_factors(*source_.at(maker), *converted_.at(maker))
                                    : factors_of(maker, false));
    if (std::ranges::none_of(made, is_changed)) return;
    std::vector<Pooled> read(channels);
    bool is_confirmed = false;
    for (size_t i = 0; i < std::min<size_t>(junction.readers.size(), 4); ++i) {  // of perhaps 1,000 experts
      const Factors own = factors_of(junction.readers[i], true);
      if (!confirms(own, made, channel_of)) continue;
      is_confirmed = true;
      for (int64_t column = 0; column < width; ++column) read[channel_of(column)].add(own[column]);
    }
    if (!is_confirmed) return;

    Factors scales(channels);
    for (int64_t c = 0; c < channels; ++c) scales[c] = settled(made[c], read[c].factor(), junction.is_norm);
    for (const std::string& reader : junction.readers) {
      Factors& columns = folds.rescalings[reader].columns;
      for (int64_t column = 0; column < width; ++column) columns.push_back(scales[channel_of(column)]);
    }
    if (has(junction.transposed_reader)) {
      folds.rescalings[junction.transposed_reader].rows = scales;
      junction.readers.push_back(junction.transposed_reader);
    }
    for (const std::string& name : {maker, junction.maker + ".bias"})
      folds.rescalings[name].rows = inverse_of(scales);
    const auto [least, greatest] = std::ranges::minmax(scales, {}, &Factor::value);
    folds.found.push_back({maker, junction.readers, least.value, greatest.value});
  }

  Folds folds;

 private:
  bool has(const std::string& name) const {
    return source_.contains(name) && converted_.contains(name) &&
           source_.at(name)->shape == converted_.at(name)->shape;
  }

  Factors factors_of(const std::string& name, bool of_columns) const {
    const auto known = folds.rescalings.find(name);
    return channel_factors(*source_.at(name), *converted_.at(name), of_columns,
                           known == folds.rescalings.end() ? Rescaling() : known->second);
  }

  // Whether a reader's columns follow the maker's changed channels more than they stay as they were. A factor
  // that they all share may be a fold in the reader's rows, so the test is the slope of one against the
  // other.
  template <class ChannelOf>
  static bool confirms(const Factors& read, const Factors& made, ChannelOf channel_of) {
    double follow = 0, stay = 0;
    std::vector<std::pair<double, double>> logs;
    for (size_t column = 0; column < read.size(); ++column) {
      const Factor& wanted = made[channel_of(static_cast<int64_t>(column))];
      if (is_known(wanted) && is_known(read[column]))
        logs.emplace_back(std::log(wanted.value), std::log(read[column].value));
    }
    double made_mean = 0, read_mean = 0, spread = 0, joint = 0;
    for (const auto& [x, y] : logs) {
      made_mean += x / static_cast<double>(logs.size());
      read_mean += y / static_cast<double>(logs.size());
      follow += std::abs(y - x);
      stay += std::abs(y);
    }
    for (const auto& [x, y] : logs) {
      spread += (x - made_mean) * (x - made_mean);
      joint += (x - made_mean) * (y - read_mean);
    }
    return follow < stay / 2 || std::abs(joint - spread) < spread / 4;
  }

  // Where the two sides disagree, the surer one stands, and the other will be found wrong.
  static Factor settled(const Factor& made, const Factor& read, bool is_norm) {
    if (!is_known(made)) return is_known(read) ? read : Factor();
    if (is_norm || !is_known(read)) return made;
    if (std::abs(std::log(made.value / read.value)) > made.uncertainty + read.uncertainty)
      return made.uncertainty <= read.uncertainty ? made : read;
    Pooled both;
    both.add(made);
    both.add(read);
    return both.factor();
  }

  const WeightsByName &source_, &converted_;
};

}  // namespace

Rescaling::Factors channel_factors(const Weight& source, const Weight& converted, bool of_columns,
                                   const Rescaling& known) {
  struct Sums {
    double count = 0, aa = 0, ab = 0, bb = 0;
  };
  const int64_t rows = source.rows(), width = columns_of(source);
  // The finer form is the regressor, since noise in a regressor biases the slope.
  const bool reversed = StorageError(source).intervals() < StorageError(converted).intervals();
  std::vector<Sums> sums(of_columns ? width : rows);
  for (int64_t r = 0; r < rows; r += of_columns ? (rows + kMostFittedRows - 1) / kMostFittedRows : 1) {
    poll_interrupt();
    std::vector<double> a = source.values(r, 1), b = converted.values(r, 1);
    for (int64_t c = 0; c < width; ++c)
      a[c] *= Rescaling::at(known.rows, r).value * Rescaling::at(known.columns, c).value;
    if (reversed) std::swap(a, b);
    // Large weights may have been clipped, so each counts as if it were no larger than the row's mean.
    double mean = 0;
    for (const double value : a) mean += std::abs(value) / static_cast<double>(width);
    for (int64_t c = 0; c < width; ++c) {
      if (a[c] == 0) continue;
      const double weight = 1 / std::max(mean * mean, a[c] * a[c]);
      Sums& sum = sums[of_columns ? c : r];
      sum = {sum.count + 1, sum.aa + weight * a[c] * a[c], sum.ab + weight * a[c] * b[c],
             sum.bb + weight * b[c] * b[c]};
    }
  }
  Factors factors;
  factors.reserve(sums.size());
  for (const Sums& sum : sums) {
    // Coarse levels also bias the slope, by up to their noise.
    const double noise = std::max(0.0, sum.aa * sum.bb / (sum.ab * sum.ab) - 1);
    const double uncertainty = 4 * std::sqrt(noise / sum.count) + std::min(noise, 0.2) + 0x1p-20;
    factors.push_back(sum.ab > 0 && sum.count > 1
                          ? Factor{reversed ? sum.aa / sum.ab : sum.ab / sum.aa, uncertainty}
                          : Factor{1, INFINITY});
  }
  return factors;
}

Folds find_folds(const Model& model, int layer, const WeightsByName& source, const WeightsByName& converted) {
  FoldFinder finder(source, converted);
  for (const Junction& junction : Junctions(model, layer).all) finder.add(junction);
  return std::move(finder.folds);
}

}  // namespace firstdiff
