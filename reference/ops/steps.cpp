#include "reference/ops/steps.h"

namespace firstdiff::reference {

void describe_convolution(Tensors& t, Stage source, const Convolution& conv, int width) {
  t.channels(Stage::conv, {source, Stage::conv_state}, width);
  t.window(Stage::conv_state, source, conv.taps - 1, width);
}

void describe_scan(Tensors& t, const Tensors::From& from, Stage gate, int count, int keys, int values) {
  t.heads(Stage::scan, from, count, values).inputs.push_back({t.layer, Stage::recurrent_state});
  t.add(Stage::recurrent_state, from,
        {{}, StageKind::accumulated, {keys, values}, {"head", "key", "value"}, count});
  t.heads(Stage::scan_gated, {Stage::scan, gate}, count, values);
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

Matrix time_step(Pass& pass, const Matrix& a, const Parameters& dt_bias) {
  const Matrix biased =
      pass.add({Stage::scan, "a + dt_bias"}, a, pass.per_token({Stage::scan, "dt_bias"}, dt_bias));
  return pass.activate({Stage::scan, "the time step"}, Activation::softplus, biased);
}

Matrix log_decay_over(Pass& pass, const Matrix& step, const Parameters& a_log) {
  const Matrix rate = pass.activate({Stage::scan, "the decay rate"}, Activation::exp,
                                    pass.per_token({Stage::scan, "A_log"}, a_log));
  return pass.multiply({Stage::scan, "the log decay"}, -rate, step);
}

}  // namespace firstdiff::reference
