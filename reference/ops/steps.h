// Steps that several mixers share.
#pragma once

#include "reference/ops/ops.h"

namespace firstdiff::reference {

// What becomes of one head's products of queries and keys.
struct Scoring {
  double scale = 0, softcap = 0;
  ScoreGrowth growth;
  std::optional<double> sink;
};

// Some of a segment's tokens, and the positions that they see.
struct Tile {
  Index token, tokens, position, positions;
};

// A short cache has one tile. In a long one, a whole matrix of scores would not fit in memory.
std::vector<Tile> tiles_of(const Mask& mask);

// scale · products, and then its softmax over what the mask shows. Both are on the way to `attn`, and are
// the tile's [token, position].
Matrix attention_scores(Pass& pass, const Mask& mask, const Tile& tile, const Scoring& scoring,
                        Matrix products);
Matrix attention_weights(Pass& pass, const Mask& mask, const Tile& tile, const Scoring& scoring,
                         const Matrix& scores);

// conv, which is after the activation, and conv_state, over `width` channels of `source`
void describe_convolution(Tensors& t, Stage source, const Convolution& conv, int width,
                          Activation activation = Activation::silu);

// The equations of scan, recurrent_state and scan_gated. In the first two, the recurrence's inputs count from
// $0. In the last, $0 is the scan and $1 the gate.
struct ScanEquations {
  std::string output, update, gated;
};

// Those three, with a state S of [keys, values] for each of `count` heads
void describe_scan(Tensors& t, const Tensors::From& from, Stage gate, int count, int keys, int values,
                   const ScanEquations& equations);

// x + (x_{t-1} - x) ⊙ mix, where x is the input of this number and the next is its shift state
std::string shifted_text(int input, std::string_view mix);

// y_t[c] = Σ_j W[c, j] · u_{t-(K-1)+j}[c] + bias[c], on the way to `conv`. It keeps `conv_state`.
Matrix convolve(Pass& pass, const Convolution& conv, const Matrix& u);

// x_{t-1} - x_t, on the way to `feeds`. It keeps the last x in `state`.
Matrix difference_from_previous(Pass& pass, Stage feeds, Stage state, const Matrix& x);

// x + δ ⊙ mix, on the way to `feeds`
Matrix shift(Pass& pass, Stage feeds, const Matrix& x, const Matrix& delta, const Matrix& mix);

// Gives each head's value to all of its channels.
Matrix per_channel(const Matrix& by_head, Index head_size);

// Δ = softplus(a + dt_bias), and the log decay -exp(A_log) ⊙ Δ, both on the way to `scan`
Matrix time_step(Pass& pass, const Matrix& a, const Parameters& dt_bias);
Matrix log_decay_over(Pass& pass, const Matrix& step, const Parameters& a_log);

// Each token's row of a table.
Matrix look_up(Pass& pass, Stage stage, const TensorView& table, std::span<const int32_t> tokens);

}  // namespace firstdiff::reference
