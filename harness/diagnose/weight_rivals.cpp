// Rivals in which an operation has another weight of the same model: a sibling's, another layer's, or its own
// with the rows cut elsewhere.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "harness/diagnose/rival.h"

namespace firstdiff {
namespace {

using reference::Normalisation;
using reference::Product;
using reference::Result;

constexpr int kNearestLayers = 8;  // on either side, beside the first and the last

// What one operation holds.
struct Holder {
  int layer;
  Site site;
  std::optional<Linear> linear;
  Parameters norm;
  Matrix parameters;
  std::optional<reference::Rotation> rotation;
};

// Runs blocks without their products, to see which weights they use.
class Inventory : Untapped, reference::Edits, reference::Rounding {
 public:
  Inventory(const Evidence& evidence, int around) : evidence_(evidence) {
    const Reference& model = evidence.model;
    const auto& nodes = evidence.history().nodes();
    const auto node =
        std::ranges::find_if(nodes, [](const Node& n) { return n.position == 0 && n.rows() > 0; });
    if (node == nodes.end()) return;
    // A traced model has a graph for the whole step only.
    segment_ = {static_cast<int>(node - nodes.begin()), 0, model.is_lazy() ? node->rows() : 1};
    const Matrix h = Matrix::Ones(segment_.rows, evidence.schema.hidden());
    const int layers = evidence.schema.layers();
    for (layer_ = 0; layer_ < layers; ++layer_) {
      if (layer_ == 0 || layer_ == layers - 1 || std::abs(layer_ - around) <= kNearestLayers) {
        reference::Pass pass({&segment_, 1}, *this, *this, this);
        model.layer(pass, layer_, h);
      }
    }
    layer_ = kNoLayer;
    reference::Pass pass({&segment_, 1}, *this, *this, this);
    model.embed(pass, std::span(node->tokens).first(segment_.rows));
    model.final_norm(pass, h);
  }

  std::vector<Holder> all;

 private:
  void add(Holder holder) {
    if (seen_.emplace(holder.layer, holder.site).second) all.push_back(std::move(holder));
  }

  void edit(Site site, Subject subject) override {
    if (const auto* product = reference::as<Product>(subject)) add({layer_, site, product->linear});
    if (const auto* lookup = reference::as<reference::Lookup>(subject))
      add({layer_, site, Linear{lookup->table}});
    if (const auto* norm = reference::as<Normalisation>(subject)) add({layer_, site, {}, norm->weight});
    if (const auto* rotation = reference::as<reference::Rotation>(subject))
      add({layer_, site, {}, {}, {}, *rotation});
    if (const auto* result = reference::as<Result>(subject)) last_result_ = result->value;
  }
  // A small weight is offered to the edits as a result, and then rounded as a weight.
  void parameters(Site site, Values values) override {
    if (std::ranges::equal(values, reference::elements(last_result_)))
      add({layer_, site, {}, {}, last_result_});
  }
  Matrix product(Site, const Linear& linear, const Matrix& x) override {
    return Matrix::Zero(x.rows(), linear.outputs());
  }
  Matrix earlier(TensorId id) override {
    return Matrix::Zero(segment_.rows, evidence_.schema.at(id).width());
  }
  void route(Stage, const Matrix&, reference::Routing& routing) override { routing.evaluated.setZero(); }

  const Evidence& evidence_;
  reference::Segment segment_;
  int layer_ = 0;
  Matrix last_result_;
  std::set<std::pair<int, Site>> seen_;
};

void give(Linear& linear, const Linear& other, bool with_bias) {
  if (linear.weight.shape != other.weight.shape) return;
  linear.weight = other.weight;
  if (with_bias) linear.bias = other.bias;
}

void propose_matrix(Rivals& rivals, const Call& op, const Linear& other, const std::string& message) {
  if (op.linear->weight.shape != other.weight.shape) return;
  rivals.add<Product>(Cause::wrong_weight, op.site, message,
                      [other](Product& p) { give(p.linear, other, false); });
  if (op.linear->bias.empty() || other.bias.empty()) return;
  rivals.add<Product>(Cause::wrong_weight, op.site, message + ", and its bias",
                      [other](Product& p) { give(p.linear, other, true); });
}

// A matrix as it is read by a kernel that takes its rows to be shorter. Their remaining columns are zero.
class ShorterRows : public Codec {
 public:
  ShorterRows(TensorView source, int64_t length) : source_(std::move(source)), length_(length) {}

  void decode(int64_t line, int64_t first, std::span<double> out) const override {
    const int64_t width = source_.shape[1], start = line * length_;
    std::vector<double> rows(2 * width);
    for (int64_t n = 0; n < 2 && start / width + n < source_.rows(); ++n)
      source_.decode(start / width + n, 0, std::span(rows).subspan(n * width, width));
    for (int64_t i = 0; i < std::ssize(out); ++i)
      out[i] = first + i < length_ ? rows[start % width + first + i] : 0;
  }

 private:
  TensorView source_;
  int64_t length_;
};

// A kernel is given the number of a matrix's outputs for that of its inputs.
void propose_shorter_rows(Rivals& rivals, const Call& op) {
  const TensorView& weight = op.linear->weight;
  const int inputs = op.linear->inputs(), outputs = op.linear->outputs();
  if (!op.site.part.empty() || outputs >= inputs) return;
  const Linear misread{{DType::f64, weight.shape, {}, std::make_shared<ShorterRows>(weight, outputs)}};
  rivals.add<Product>(Cause::layout, op.site,
                      fmt::format("{} takes each row of its weight to have {} inputs, not {}",
                                  describe(op.site), outputs, inputs),
                      [misread](Product& p) { give(p.linear, misread, false); });
}

void propose_small(Rivals& rivals, Site site, const std::string& message, const Matrix& other) {
  rivals.add<Result>(Cause::wrong_weight, site, message, [other](Result& r) {
    if (r.value.rows() == other.rows() && r.value.cols() == other.cols()) r.value = other;
  });
}

void propose_norm_weight(Rivals& rivals, Site site, const std::string& message, const Parameters& other) {
  rivals.add<Normalisation>(Cause::wrong_weight, site, message, [other](Normalisation& n) {
    if (n.weight.size() == other.size()) n.weight = other;
  });
}

// A small weight has one value for each head or channel, and an index into it may be off.
void propose_neighbours(Rivals& rivals, const Holder& own) {
  const Matrix right =
      own.norm.empty() ? own.parameters : Matrix::Map(own.norm.data(), 1, std::ssize(own.norm));
  if (right.size() < 2) return;
  const Index count = right.rows() > 1 ? right.rows() : right.size();
  const auto by_entry = Matrix::Map(right.data(), count, right.size() / count);
  for (const int shift : {-1, 0, 1}) {
    Matrix other = right;
    auto entries = Matrix::Map(other.data(), count, right.size() / count);
    for (Index n = 0; n < count; ++n)
      entries.row(n) = by_entry.row(shift == 0 ? 0 : (n + shift + count) % count);
    const std::string message =
        fmt::format("in {}, each head or channel has the weight of the {}", describe(own.site),
                    shift == 0  ? "first"
                    : shift < 0 ? "one before"
                                : "next");
    if (own.norm.empty()) {
      propose_small(rivals, own.site, message, other);
    } else {
      propose_norm_weight(rivals, own.site, message, {other.data(), other.data() + other.size()});
    }
  }
}

// Sliding and global layers often have a RoPE each.
void propose_rope(Rivals& rivals, const Call& op, const Holder& other) {
  const reference::Rotation &own = *op.rotation, &theirs = *other.rotation;
  if (own.frequencies.size() != theirs.frequencies.size() || own.frequencies == theirs.frequencies) return;
  const auto edit = [theirs](reference::Rotation& r) {
    if (r.frequencies.size() != theirs.frequencies.size()) return;
    r.frequencies = theirs.frequencies;
    r.amplitude = theirs.amplitude;
  };
  const std::string what = fmt::format(" has the frequencies of layer {}", other.layer);
  rivals.add<reference::Rotation>(Cause::rope_layout, op.site, describe(op.site) + what, edit);
  if (rivals.is_first_untapped(op.site, Role::rotation))
    rivals.add<reference::Rotation>(Cause::rope_layout, std::nullopt, "RoPE" + what, edit);
}

// Where neither result is traced, two weights that have changed places show together.
void propose_swaps(Rivals& rivals, std::span<const Call> operations) {
  for (const Call& a : operations) {
    for (const Call& b : operations) {
      if (&a >= &b || !a.linear || !b.linear || a.linear->weight.shape != b.linear->weight.shape ||
          !a.site.part.empty() || !b.site.part.empty())
        continue;
      rivals.add<Product>(
          Cause::wrong_weight, std::nullopt,
          fmt::format("{} and {} have each other's weights", describe(a.site), describe(b.site)),
          [first = std::pair(a.site, *a.linear), second = std::pair(b.site, *b.linear)](
              Product& p, const LaneView& lane) {
            if (lane.site == first.first) give(p.linear, second.second, true);
            if (lane.site == second.first) give(p.linear, first.second, true);
          });
    }
  }
}

}  // namespace

void propose_other_weights(Rivals& rivals, std::span<const Call> operations) {
  const Evidence& evidence = *rivals.of.evidence;
  const int layer = rivals.of.window.index;
  const Inventory inventory(evidence, rivals.of.window.layer_before(evidence.schema) + 1);
  for (const Call& op : operations) {
    const auto own = std::ranges::find_if(
        inventory.all, [&](const Holder& h) { return h.layer == layer && h.site == op.site; });
    const bool is_small = own != inventory.all.end() && own->parameters.size() > 0;
    if (own != inventory.all.end()) propose_neighbours(rivals, *own);
    if (op.linear) propose_shorter_rows(rivals, op);
    for (const Holder& other : inventory.all) {
      // A sibling, the same operation of another layer, or the embedding's or the final norm's. The head has
      // any layer for a neighbour.
      if (other.layer == layer ? other.site == op.site
                               : other.site != op.site && other.layer != kNoLayer && layer != kNoLayer)
        continue;
      const std::string message = fmt::format(
          "{} has the weight of {}{}", describe(op.site), describe(other.site),
          other.layer == layer || other.layer == kNoLayer ? "" : fmt::format(" of layer {}", other.layer));
      if (op.rotation && other.rotation) propose_rope(rivals, op, other);
      if (op.linear && other.linear) propose_matrix(rivals, op, *other.linear, message);
      if (op.norm && !other.norm.empty() && other.norm.size() == op.norm->weight.size())
        propose_norm_weight(rivals, op.site, message, other.norm);
      if (is_small && other.parameters.size() == own->parameters.size())
        propose_small(rivals, op.site, message, other.parameters);
    }
  }
  propose_swaps(rivals, operations);
}

}  // namespace firstdiff
