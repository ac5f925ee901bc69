#include "reference/ops/steps.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/interrupt.h"

namespace firstdiff::reference {
namespace {

const Site kScores{Stage::attn, "each score"};

Matrix grown(Pass& pass, const ScoreGrowth& growth, Index first_position, const Matrix& scores) {
  if (pass.departs({Stage::attn, "the scores do not grow with the position"}, Departure::scale))
    return scores;
  Matrix factors(scores.rows(), 1);
  for (Index t = 0; t < scores.rows(); ++t) {
    const Index periods = (first_position + t + growth.offset) / growth.period;
    factors(t, 0) = 1 + growth.rate * std::log1p(static_cast<double>(periods));
  }
  pass.rounding().stored(kScores, elements(factors));
  return pass.value({Stage::attn, "each grown score"}, factors.col(0).asDiagonal() * scores);
}

// An engine may take the softmax without the sink, and multiply by σ(ln Σ exp(scores) - sink). The rounding
// of that logarithm and of the difference are then errors of the sink.
double rounded_sink(Pass& pass, double sink, const Block& scores) {
  const double largest = scores.size() > 0 ? scores.maxCoeff() : 0;
  const double total = largest + std::log(std::max(1.0, (scores.array() - largest).exp().sum()));
  Eigen::RowVector2d terms(total, sink - total);
  pass.rounding().stored(kScores, {terms.data(), 2});
  return terms.sum();
}

}  // namespace

std::vector<Tile> tiles_of(const Mask& mask) {
  const Index rows = mask.segment.rows;
  if (mask.length <= kLongCache) return {{0, rows, 0, mask.length}};
  // With fewer tokens, loading the keys would cost more than multiplying them.
  constexpr Index kLeastTokens = 64, kScoresAtOnce = 1 << 17;
  const Index each = std::max(kLeastTokens, kScoresAtOnce / mask.length);
  std::vector<Tile> tiles;
  for (Index t = 0; t < rows; t += each) {
    const Index count = std::min(each, rows - t);
    // A hypothesis may need the scores of the step's later tokens, and is tried only on whole caches.
    const Index end =
        mask.segment.appends ? std::ranges::max(std::span(mask.end).subspan(t, count)) : mask.length;
    const Index first = std::min(std::ranges::min(std::span(mask.begin).subspan(t, count)), end - 1);
    tiles.push_back({t, count, first, end - first});
  }
  return tiles;
}

Matrix attention_scores(Pass& pass, const Mask& mask, const Tile& tile, const Scoring& scoring,
                        Matrix products) {
  poll_interrupt();
  pass.rounding().stored(kScores, elements(products));
  products *= pass.constant(kScores, scoring.scale);
  Matrix scores = pass.value(kScores, products);
  if (scoring.growth.rate != 0)
    scores = grown(pass, scoring.growth, mask.segment.position + tile.token, scores);
  if (scoring.softcap == 0) return scores;
  const bool early = pass.departs({Stage::attn, "the softcap is applied before the scale"}, Departure::order);
  return pass.softcap({Stage::attn, "each capped score"}, scoring.softcap * (early ? scoring.scale : 1),
                      scores);
}

Matrix attention_weights(Pass& pass, const Mask& mask, const Tile& tile, const Scoring& scoring,
                         const Matrix& scores) {
  Matrix weights(scores.rows(), scores.cols());
  Eigen::RowVectorXd buffer(scores.cols() + mask.padding + 1);
  for (Index t = 0; t < scores.rows(); ++t) {
    const Index first = mask.begin[tile.token + t] - tile.position,
                seen = mask.end[tile.token + t] - mask.begin[tile.token + t];
    auto p = buffer.head(seen + mask.padding + (scoring.sink ? 1 : 0));
    p.head(seen) = scores.row(t).segment(first, seen);
    p.segment(seen, mask.padding).setZero();
    if (scoring.sink) p[p.size() - 1] = rounded_sink(pass, *scoring.sink, p.head(seen));
    pass.softmax(kScores, elements(p));
    weights.row(t).head(first).setZero();
    weights.row(t).segment(first, seen) = p.head(seen);
    weights.row(t).tail(scores.cols() - first - seen).setZero();
  }
  return pass.value({Stage::attn, "each softmax weight"}, weights);
}

void describe_convolution(Tensors& t, Stage source, const Convolution& conv, int width,
                          Activation activation) {
  t.channels(Stage::conv, {source, Stage::conv_state}, width);
  t.is(text::activated(activation, fmt::format("Σ_j kernel[j] ⊙ $0[t − {} + j]{}", conv.taps - 1,
                                               conv.bias.empty() ? "" : " + b")) +
       ", with the rows before the step from $1");
  t.window(Stage::conv_state, source, conv.taps - 1, width);
}

void describe_scan(Tensors& t, const Tensors::From& from, Stage gate, int count, int keys, int values,
                   const ScanEquations& equations) {
  t.heads(Stage::scan, from, count, values).inputs.push_back({t.layer, Stage::recurrent_state});
  t.is(fmt::format("{}, with S as recurrent_state after the token: {}", equations.output, equations.update));
  t.add(Stage::recurrent_state, from,
        {{}, StageKind::accumulated, {keys, values}, {"head", "key", "value"}, count});
  t.is("S after every token: " + equations.update);
  t.heads(Stage::scan_gated, {Stage::scan, gate}, count, values);
  t.is(equations.gated);
}

std::string shifted_text(int input, std::string_view mix) {
  return fmt::format("(${0} + (${1} − ${0}) ⊙ {2})", input, input + 1, mix);
}

Matrix convolve(Pass& pass, const Convolution& conv, const Matrix& u) {
  const Matrix kernel = pass.parameters({Stage::conv, "the kernel"}, conv.kernel, u.cols()).transpose();
  Matrix y = Matrix::Zero(u.rows(), u.cols());
  for (const Segment& s : pass.segments()) {
    const Matrix inputs = pass.extend_window(Stage::conv_state, s, u, conv.taps - 1);
    auto sum = y.middleRows(s.first, s.rows);
    for (Index j = 0; j < conv.taps; ++j) {
      sum.array() += inputs.middleRows(j, s.rows).array().rowwise() * kernel.row(j).array();
      pass.rounding().accumulated(Stage::conv, elements(sum));
    }
  }
  y = pass.value({Stage::conv, "the convolution"}, y);
  if (conv.bias.empty()) return y;
  return pass.add({Stage::conv, "the biased convolution"}, y,
                  pass.per_token({Stage::conv, "the bias"}, conv.bias), {.b = "the bias"});
}

Matrix difference_from_previous(Pass& pass, Stage feeds, Stage state, const Matrix& x) {
  Matrix previous(x.rows(), x.cols());
  for (const Segment& s : pass.segments())
    previous.middleRows(s.first, s.rows) = pass.extend_window(state, s, x, 1).topRows(s.rows);
  return pass.value({feeds, "the difference from the previous token"}, previous - x);
}

Matrix shift(Pass& pass, Stage feeds, const Matrix& x, const Matrix& delta, const Matrix& mix) {
  return pass.add({feeds, "the shifted input"}, x, pass.multiply({feeds, "the token shift"}, delta, mix));
}

Matrix per_channel(const Matrix& by_head, Index head_size) {
  Matrix wide(by_head.rows(), by_head.cols() * head_size);
  for (Index i = 0; i < by_head.size(); ++i) std::fill_n(wide.data() + i * head_size, head_size, by_head(i));
  return wide;
}

Matrix time_step(Pass& pass, const Matrix& a, const Parameters& dt_bias) {
  const Matrix biased =
      pass.add({Stage::scan, "a + dt_bias"}, a, pass.per_token({Stage::scan, "dt_bias"}, dt_bias));
  return pass.activate({Stage::scan, "the time step"}, Activation::softplus, biased);
}

Matrix log_decay_over(Pass& pass, const Matrix& step, const Parameters& a_log) {
  const Matrix rate = pass.activate({Stage::scan, "the decay rate"}, Activation::exp,
                                    pass.per_token({Stage::scan, "A_log"}, a_log));
  return pass.multiply({Stage::scan, "the log decay"}, per_channel(-rate, step.cols() / rate.cols()), step);
}

Matrix look_up(Pass& pass, Stage stage, const TensorView& table, std::span<const int32_t> tokens) {
  TensorView read = table;
  pass.edit(stage, Lookup{read});
  const Weights weights{read, pass.rounding().weight_type(stage)};
  Matrix rows(tokens.size(), table.row_elements());
  for (Index t = 0; t < rows.rows(); ++t) rows.row(t) = weights.rows(tokens[t], 1);
  const Quantisation* form = table.quantisation();
  if (!form || !(form->has_offsets || form->has_zero_points)) return rows;

  // An engine may store scale · level before it adds the offset, and the two may nearly cancel.
  Matrix scaled(rows.rows(), rows.cols());
  std::vector<QuantisedValue> factors(rows.cols());
  for (Index t = 0; t < rows.rows(); ++t) {
    table.take_apart(tokens[t], 0, factors);
    for (Index c = 0; c < rows.cols(); ++c) scaled(t, c) = factors[c].scale * factors[c].level;
  }
  Matrix rounded = scaled;
  pass.rounding().stored(stage, {elements(rounded), rounded.rows()});
  return rows + (rounded - scaled);
}

}  // namespace firstdiff::reference
