// LFM2's mixer:   b, c, u = W_in x;   y = W_out (c ⊙ conv(b ⊙ u))
#include "reference/ops/ops.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {

std::string_view describe(Tensors& t, const ShortConv& m, Stage x, Stage out) {
  using enum Stage;
  t.channels(in_proj, {x}, m.in.outputs());
  t.is(text::product("in", m.in));
  t.channels(conv_in, {in_proj}, t.hidden);
  t.is("the first third of $0 ⊙ its last third");
  describe_convolution(t, conv_in, m.conv, t.hidden, Activation::identity);
  t.channels(conv_gated, {conv, in_proj}, t.hidden);
  t.is("$0 ⊙ the middle third of $1");
  t.project(out, "out", m.out);
  return "short convolution";
}

Matrix forward(Pass& pass, const ShortConv& m, const Matrix& x, Stage out) {
  const Matrix all = pass.linear(Stage::in_proj, m.in, x);
  Matrix b = all.leftCols(x.cols()), c = all.middleCols(x.cols(), x.cols()), u = all.rightCols(x.cols());
  if (pass.departs({Stage::conv_in, "the first and second thirds of in_proj have changed places"},
                   Departure::layout))
    b.swap(c);
  if (pass.departs({Stage::conv_in, "the second and last thirds of in_proj have changed places"},
                   Departure::layout))
    c.swap(u);
  if (pass.departs({Stage::conv_in, "the convolution's input lacks its gate"}, Departure::term)) b.setOnes();
  const Matrix conv_in = pass.multiply(Stage::conv_in, b, u);
  const Matrix conv = pass.activate(Stage::conv, Activation::identity, convolve(pass, m.conv, conv_in));

  if (pass.departs({Stage::conv_gated, "the convolution's output takes the input's gate"}, Departure::layout))
    c = b;
  if (pass.departs({Stage::conv_gated, "the convolution's output lacks its gate"}, Departure::term))
    c.setOnes();
  const Matrix gate = pass.activate({Stage::conv_gated, "the gate"}, Activation::identity, c);
  return pass.linear(out, m.out, pass.multiply(Stage::conv_gated, conv, gate));
}

}  // namespace firstdiff::reference
