// Rivals for sums, products, functions, and the size, order and type of any value.
#include <fmt/format.h>

#include "core/text.h"
#include "harness/diagnose/rival.h"

namespace firstdiff {
namespace {

using reference::elements;
using reference::Product;
using reference::Result;
using reference::Terms;

std::string previous_term(const Case& c) {
  const Schema& schema = c.evidence->schema;
  const int layer = c.window.layer_before(schema);
  return fmt::format("the {} of layer {} is missing: the residual stream was read as it stood before that",
                     schema.sum_at({layer, Stage::output}).value().term->label, layer);
}

// The stream that a term is added to may lack the term before, which is this layer's or the previous one's.
void propose_older_stream(Rivals& rivals, Site site, const Schema::Sum& sum) {
  const Case& c = rivals.of;
  if (const auto earlier = c.evidence->schema.sum_at(sum.stream->id); earlier && earlier->stream->source) {
    rivals.add<Terms>(
        Cause::term_dropped, site,
        fmt::format("the {} is missing: {} equals {} + {}", earlier->term->label, describe(site),
                    name_of(earlier->stream->id.stage), name_of(sum.term->id.stage)),
        [](Terms& t, const LaneView& lane) { t.a = lane.input(); });
  } else if (sum.stream->source && c.inputs[0].before_last) {
    rivals.add<Terms>(Cause::term_dropped, site, previous_term(c),
                      [](Terms& t, const LaneView& lane) { t.a = lane.before_last(); });
  }
}

// The types that are narrower than the site's.
std::vector<DType> narrower_types(const Case& c, Site site) {
  const Arithmetic& arithmetic = c.arithmetics.of(site.stage);
  const DType type = site.part.empty() || site.part == kAsRead ? arithmetic.type : arithmetic.accumulate;
  if (type == DType::bf16) return {};
  return type == DType::f16 ? std::vector{DType::bf16} : std::vector{DType::bf16, DType::f16};
}

void propose_layouts(Rivals& rivals, Site site, const Matrix& value) {
  const std::string name = describe(site);
  const Index rows = value.rows(), width = value.cols();
  if (rows > 1 && width > 1) {  // `rows` is the first span's, or a weight's own
    rivals.add<Result>(Cause::layout, site, name + " has its two axes swapped", [=](Result& r) {
      if (r.value.rows() >= rows && r.value.cols() == width)
        transpose_in_place(elements(r.value.topRows(rows)), rows, width);
    });
    rivals.add<Result>(Cause::layout, site, name + " was reshaped where it needed transposing",
                       [=](Result& r) {
                         if (r.value.rows() >= rows && r.value.cols() == width)
                           transpose_in_place(elements(r.value.topRows(rows)), width, rows);
                       });
  }
  rivals.add<Result>(Cause::layout, site, name + " has its last axis reversed",
                     [](Result& r) { r.value.rowwise().reverseInPlace(); });

  const Index size = site.part.empty() || site.part == kAsRead ? rivals.stage(site).head_width() : width;
  const Index heads = width / size;
  if (heads == 1) return;
  for (const auto& [outer, inner] : {std::pair(heads, size), std::pair(size, heads)}) {
    rivals.add<Result>(Cause::layout, site, name + " has its head and channel axes swapped",
                       [outer = outer, inner = inner](Result& r) {
                         for (auto row : r.value.rowwise()) transpose_in_place(elements(row), outer, inner);
                       });
  }
  if (rows == 1) return;
  rivals.add<Result>(Cause::layout, site,
                     name + " is laid out as [head, token, size], not [token, head, size]", [=](Result& r) {
                       const Matrix by_token = r.value.topRows(rows);
                       for (Index n = 0; n < heads; ++n)
                         Matrix::Map(r.value.data() + n * rows * size, rows, size) =
                             by_token.middleCols(n * size, size);
                     });
  rivals.add<Result>(
      Cause::layout, site, name + " is taken for [head, token, size], and rearranged", [=](Result& r) {
        const Matrix by_token = r.value.topRows(rows);
        for (Index n = 0; n < heads; ++n)
          r.value.block(0, n * size, rows, size) = Matrix::Map(by_token.data() + n * rows * size, rows, size);
      });
}

// A clamp leaves several values at exactly its bound.
void propose_clamps(Rivals& rivals, Site site) {
  const Matrix engine = rivals.target.engine();
  const auto bound = [&](double value, double none) {
    return (engine.array() == value).count() > 2 && value != 0 ? value : none;
  };
  const double low = bound(engine.minCoeff(), -INFINITY), high = bound(engine.maxCoeff(), INFINITY);
  if (low == high || (std::isinf(low) && std::isinf(high))) return;
  // The largest values of e4m3 in its two kinds, of e5m2 and of f16.
  const auto is_last = [](double end) {
    return std::isinf(end) || std::ranges::count(std::array{240, 448, 57344, 65504}, std::abs(end)) > 0;
  };
  rivals.add<Result>(is_last(low) && is_last(high) ? Cause::saturation : Cause::activation, site,
                     fmt::format("{} is clamped to [{:g}, {:g}]", describe(site), low, high),
                     [=](Result& r) { r.value = r.value.cwiseMax(low).cwiseMin(high); });
}

// Kernels give each expert a buffer of fixed length.
void propose_capacities(Rivals& rivals, Site site) {
  for (Index room = 1; room < rivals.target.rows; room += room < kLargestTile ? 1 : room) {
    rivals.add<Result>(
        Cause::term_dropped, site,
        fmt::format("each expert takes only its first {}, and drops the rest", counted(room, "token")),
        [room](Result& r) { r.value.bottomRows(std::max<Index>(0, r.value.rows() - room)).setZero(); });
  }
}

// Engines for Mamba keep the time step within limits, which are powers of ten.
void propose_limits(Rivals& rivals, Site site) {
  for (const double limit : {1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0}) {
    rivals.add<Result>(Cause::activation, site, fmt::format("{} is never below {:g}", describe(site), limit),
                       [limit](Result& r) { r.value = r.value.cwiseMax(limit); });
    rivals.add<Result>(Cause::activation, site, fmt::format("{} is never above {:g}", describe(site), limit),
                       [limit](Result& r) { r.value = r.value.cwiseMin(limit); });
  }
}

// Whether the product's input is a traced norm of the layer's input. Otherwise that norm has its own rival.
bool takes_first_norm(const Rivals& rivals, Site site, const Product& product) {
  const Case& c = rivals.of;
  const std::vector<TensorId>& inputs = rivals.stage(site).inputs;
  if (inputs.size() != 1 || !c.tapped.contains(inputs[0].stage)) return false;
  const StageInfo& norm = c.evidence->schema.at(inputs[0]);
  return norm.role == Role::norm && norm.inputs.size() == 1 && c.evidence->schema.at(norm.inputs[0]).source &&
         product.input.cols() == norm.width() && !c.evidence->model.is_lazy();
}

}  // namespace

void propose(Rivals& rivals, Site site, const Result& result) {
  const Case& c = rivals.of;
  const StageInfo& stage = rivals.stage(site);
  const bool reads_residual = (stage.role == Role::residual && stage.source) ||
                              (site.stage == Stage::final_norm && !site.part.empty());
  if (reads_residual && c.inputs[0].before_last) {
    rivals.add<Result>(Cause::term_dropped, site, previous_term(c),
                       [](Result& r, const LaneView& lane) { r.value = lane.before_last(); });
  }
  rivals.add_scale<Result>(site, describe(site), [](Result& r) -> Matrix& { return r.value; });
  for (const DType type : narrower_types(c, site)) {
    rivals.add<Result>(
        Cause::precision, site,
        fmt::format("{} is rounded to {}, which is not declared", describe(site), info(type).name),
        [type](Result& r) { round_to(type, elements(r.value)); });
  }
  propose_layouts(rivals, site, result.value);
  if (site == Site(rivals.target.check.stage->id.stage)) propose_clamps(rivals, site);
  if (site.part == reference::kBranchOutput && !rivals.target.check.stage->is_state())
    propose_capacities(rivals, site);
}

void propose(Rivals& rivals, Site site, const Terms& terms) {
  const std::string name = describe(site);
  std::string without_a = fmt::format("{} is missing from {}", terms.names.a, name),
              without_b = fmt::format("{} is missing from {}", terms.names.b, name);
  if (const auto sum = rivals.of.evidence->schema.sum_at(rivals.stage(site).id); sum && site.part.empty()) {
    without_a = fmt::format("the residual was not added: {} equals {}", name, name_of(sum->term->id.stage));
    without_b = fmt::format("the {} was not added: {} equals {}", sum->term->label, name,
                            name_of(sum->stream->id.stage));
    propose_older_stream(rivals, site, *sum);
  }
  rivals.add<Terms>(Cause::term_dropped, site, without_a, [](Terms& t) { t.a.setZero(); });
  rivals.add<Terms>(Cause::term_dropped, site, without_b, [](Terms& t) { t.b.setZero(); });
  rivals.add_scale<Terms>(site, fmt::format("{} of {}", terms.names.a, name),
                          [](Terms& t) -> Matrix& { return t.a; });
  rivals.add_scale<Terms>(site, fmt::format("{} of {}", terms.names.b, name),
                          [](Terms& t) -> Matrix& { return t.b; });
}

void propose(Rivals& rivals, Site site, const Product& product) {
  const std::string name = describe(site);
  const TensorView& weight = product.linear.weight;
  if (!product.linear.bias.empty()) {
    rivals.add<Product>(Cause::term_dropped, site, "the bias is missing from " + name,
                        [](Product& p) { p.linear.bias.clear(); });
    rivals.add_scale<Product>(site, name + ", before its bias,",
                              [](Product& p) -> Matrix& { return p.input; });
  }
  if (takes_first_norm(rivals, site, product)) {
    rivals.add<Product>(Cause::term_dropped, site, name + " takes the layer's input, not its norm",
                        [](Product& p, const LaneView& lane) { p.input = lane.input(); });
  }
  if (product.linear.inputs() == product.linear.outputs()) {
    Matrix whole = reference::Weights{weight, {}}.rows(0, weight.rows());
    const auto values = elements(whole);
    transpose_in_place(values, weight.rows(), weight.rows());
    const auto transposed = std::make_shared<Tensor>(Tensor::from_values(DType::f32, weight.shape, values));
    rivals.add<Product>(Cause::layout, site, "the weight of " + name + " is transposed",
                        [transposed](Product& p) {
                          if (p.linear.weight.shape == transposed->shape)
                            p.linear = {transposed->view(), p.linear.bias};
                        });
  }
  for (Index tile = 4; tile <= kLargestTile; tile *= 2) {
    const Index all = product.linear.inputs(), tail = all % tile;
    if (tail == 0 || tail == all) continue;
    rivals.add<Product>(Cause::term_dropped, site,
                        fmt::format("{} sums only the first {} of its {} inputs", name, all - tail, all),
                        [tail](Product& p) { p.input.rightCols(std::min(tail, p.input.cols())).setZero(); });
  }
  propose_quantised(rivals, site, product);
  for (const DType type : narrower_types(rivals.of, site.stage)) {
    const auto round_input = [type](Product& p) { round_to(type, elements(p.input)); };
    const auto round_weights = [type](Arithmetic& arithmetic) { arithmetic.weights = type; };
    const auto message = [&](const char* what) {
      return fmt::format("the {} of {} rounded to {}, which is not declared", what, name, info(type).name);
    };
    rivals.add<Product>(Cause::precision, site, message("inputs") + " (matmul_input)", round_input);
    rivals.add<Product>(Cause::precision, site, message("weights") + " (weights)", [](Product&) {}).declare =
        round_weights;
    rivals
        .add<Product>(
            Cause::precision, site,
            message("inputs and weights") + (type == DType::f16 ? "; tf32 keeps the same bits" : ""),
            round_input)
        .declare = round_weights;
  }
}

void propose(Rivals& rivals, Site site, const reference::Slice& slice) {
  using reference::Slice;
  const std::string name = describe(site);
  const Index piece = slice.first / slice.width;
  rivals.add<Slice>(Cause::layout, site, name + " was split off as one run of the row, not head by head",
                    [piece](Slice& s) {
                      s.first = piece * s.width * s.count;
                      s.stride = s.width;
                    });
  rivals.add<Slice>(Cause::layout, site, name + " was taken from the other part of each head",
                    [](Slice& s) { s.first = (s.first + s.width) % s.stride; });
  if (piece > 0)
    rivals.add<Slice>(Cause::layout, site, name + " was read as if its heads were dense",
                      [](Slice& s) { s.stride = s.width; });
}

void propose(Rivals& rivals, Site site, Activation function) {
  constexpr std::array kNames{"no function", "sigmoid",          "SiLU", "softplus", "tanh", "exp",
                              "GELU",        "GELU's tanh form", "ReLU"};
  static_assert(kNames.size() == static_cast<size_t>(Activation::relu) + 1);
  if (function == Activation::softplus) propose_limits(rivals, site);
  for (size_t i = 0; i < kNames.size(); ++i) {
    const auto other = static_cast<Activation>(i);
    if (other == function) continue;
    rivals.add<Activation>(Cause::activation, site,
                           fmt::format("{} applies {} in place of {}", describe(site), kNames[i],
                                       kNames[static_cast<size_t>(function)]),
                           [other](Activation& f) { f = other; });
  }
}

void propose(Rivals& rivals, Site site, const reference::Departure& departure) {
  if (departure.kind == reference::Departure::state) return propose_lost_state(rivals, site);
  constexpr std::array kCauses{Cause::update_order, Cause::activation,   Cause::term_dropped,
                               Cause::layout,       Cause::head_mapping, Cause::scale};
  rivals.add<reference::Departure>(kCauses.at(departure.kind), site, std::string(site.part),
                                   [](reference::Departure& d) { d.taken = true; });
}

}  // namespace firstdiff
