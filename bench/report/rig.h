#pragma once

#include <chrono>
#include <cstdlib>
#include <string>

#include "core/stage.h"
#include "reference/schema.h"

namespace firstdiff::bench {

// The tensors of an attention model of these sizes, which has no weights.
inline Schema table_of(int layers, int hidden, int vocab) {
  Mlp mlp;
  mlp.up.weight.shape = {3 * hidden, hidden};
  mlp.gate = mlp.up;
  mlp.down.weight.shape = {hidden, 3 * hidden};
  Attention attention{.map = {hidden / 128, hidden / 512}, .head_size = 128, .gated = true};
  attention.q_norm = attention.k_norm = Norm();
  attention.rope.frequencies = {1};
  attention.q.weight.shape = {2 * hidden, hidden};
  attention.k.weight.shape = attention.v.weight.shape = {hidden / 4, hidden};
  attention.out.weight.shape = {hidden, hidden};  // It gives the size of a value head.
  Model model{.hidden = hidden, .vocab = vocab};
  model.layers.resize(layers, {{{Sublayer::mixer, Norm(), {{attention}}}, {Sublayer::mlp, Norm(), {{mlp}}}}});
  return reference::schema_of(model);
}

// The wall time of a shell command, or a negative number if it fails.
inline double seconds_for(const std::string& command) {
  const auto start = std::chrono::steady_clock::now();
  if (std::system(("{ " + command + "; } >/dev/null 2>&1").c_str()) != 0) return -1;
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace firstdiff::bench
