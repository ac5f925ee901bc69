// Writes scenarios in a few words each.
#pragma once

#include <random>

#include "harness/scenario/scenario.h"

namespace firstdiff {

class Script {
 public:
  Script(int vocab, uint64_t seed) : vocab_(vocab), random_(seed) {}

  // The standard fixes mt19937_64's output but not that of its distributions.
  int below(int limit) { return static_cast<int>(random_() % static_cast<uint64_t>(limit)); }
  Tokens tokens(int count) {
    Tokens drawn(count);
    for (int32_t& token : drawn) token = below(vocab_);
    return drawn;
  }

  Script& add(Op op) {
    scenario.steps.push_back(std::move(op));
    return *this;
  }
  Script& eval(int seq, int count) { return add(Op::eval(seq, tokens(count))); }
  Script& decode(int seq, int steps) {
    for (int i = 0; i < steps; ++i) eval(seq, 1);
    return *this;
  }
  // Pairs of a sequence and its number of tokens.
  Script& batch(const std::vector<std::pair<int, int>>& pieces, Padding padding = {}) {
    Op op{.seq = pieces.at(0).first, .padding = padding};
    for (const auto& [seq, count] : pieces) op.pieces.push_back({seq, tokens(count)});
    return add(op);
  }
  Script& reset(int seq) { return add({OpKind::reset, seq}); }
  Script& fork(int seq, int from) { return add({OpKind::fork, seq, from}); }
  Script& save(int seq, int snapshot) { return add({OpKind::save, seq, snapshot}); }
  Script& restore(int seq, int snapshot) { return add({OpKind::restore, seq, snapshot}); }
  Script& rollback(int seq, int count) { return add({OpKind::rollback, seq, 0, count}); }
  Script& generate(int seq, Tokens prompt, int count, Tokens stop = {}) {
    return add({OpKind::generate, seq, 0, count, {{seq, std::move(prompt)}}, std::move(stop)});
  }

  Scenario scenario;

 private:
  int vocab_;
  std::mt19937_64 random_;
};

}  // namespace firstdiff
