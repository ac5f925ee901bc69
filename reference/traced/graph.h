// One forward pass of a PyTorch model, as the operations that its source made. The Python package fills it
// in.
//
// Moving data is not an operation. While the source runs, each tensor holds the addresses of its values in
// place of the values, so PyTorch itself works out every view, copy and write in place. An operand is then
// just a list of addresses.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <unordered_map>

#include "core/stage.h"
#include "reference/linalg/matrix.h"

namespace firstdiff::reference::traced {

// An address is a node's number, and then the place within its value in so many bits.
constexpr int kOffsetBits = 28;

// operations.cpp says what each takes.
// clang-format off
#define FIRSTDIFF_TRACED_OPS(X) \
  X(constant) X(table) X(weight) X(positions) X(lookup) \
  X(add) X(subtract) X(multiply) X(divide) X(power) X(maximum) X(less) X(equal) X(where) X(round) \
  X(negate) X(abs) X(floor) X(sqrt) X(log) X(log1p) X(exp) X(expm1) X(erf) X(sin) X(cos) \
  X(activate) X(norm) X(rotate) X(mask) X(share) X(softmax) X(sum) X(largest) X(cumsum) \
  X(linear) X(experts) X(product) X(solve) X(choose) X(take) X(put) \
  X(copy) X(load) X(store) X(extend)
// clang-format on

enum class Op : uint8_t {
#define FIRSTDIFF_ENUMERATOR(name) name,
  FIRSTDIFF_TRACED_OPS(FIRSTDIFF_ENUMERATOR)
#undef FIRSTDIFF_ENUMERATOR
};

// What the source holds a result in: the type of its activations, f32 whatever that is, or integers.
enum class Held : uint8_t { narrow, wide, exact };

// Where in the source an operation is.
struct Place {
  Place(std::string part_text, std::string source_text);

  std::string part;    // for a Site, such as "the sum at model.py:12"
  std::string source;  // the file, the line's number and its text
  // For the Sites of rivals that leave out the first operand, the second, and the rows of earlier steps:
  // those that it makes, and those that it reads.
  std::array<std::string, 4> without;
};

struct Operand {
  struct Run {
    uint32_t source, first, count;  // `source` is a place in `sources`
    int32_t step;
  };

  // `strides` are in elements. Throws std::invalid_argument for what is no address among `nodes` nodes.
  static Operand of(const double* addresses, std::span<const Index> shape, std::span<const Index> strides,
                    size_t nodes);

  std::vector<int> sources;  // nodes
  std::vector<Run> runs;
  Index size = 0, columns = 0;
};

struct Node {
  Op op = Op::constant;
  Held held = Held::exact;
  Index rows = 0, columns = 0;  // of its value
  int block = 0;                // 0 is the embedding; then come the layers, the final norm and the head
  // Not negative if the value and each operand have a row for each token. The same operation then has the
  // same key in every graph of the model.
  int key = -1;
  std::shared_ptr<const Place> place;
  std::vector<Operand> operands;
  std::vector<double> numbers;
  std::vector<TensorView> data;  // whoever fills in the graph keeps the bytes
  std::vector<Stage> stages;     // the names of its value, or the state that it reads or writes

  // The graph works these out.
  bool is_static = false;  // it depends on no activation
  bool in_loop = false;    // it is on the way from a state back to that state, so steps must take turns at it
  int uses = 0;            // by its own block
  Stage owner = Stage::output;  // the first stage that is computed from it

  bool is_by_token() const { return key >= 0; }
  bool is_state() const { return op == Op::load || op == Op::store || op == Op::extend; }
  bool is_fork() const { return op == Op::choose && !data.empty(); }  // see Graph::with_choices
  bool is_activation() const { return !stages.empty() && !is_state(); }
};

class Graph;
using GraphPtr = std::shared_ptr<const Graph>;

class Graph {
 public:
  // The pass evaluates so many tokens, from this position on. Node 0 is the constant zero.
  Graph(Index first_position, Index count);

  const Index position, tokens;
  // Source that loops over its chosen experts has another graph for each choice. Its Op::choose nodes then
  // have the choice that was traced as their data, and this gives the graph for other first choices of a
  // block. That has the same nodes up to the last of those. Any thread may call it.
  std::function<GraphPtr(int block, const std::vector<std::vector<double>>& choices)> with_choices;

  int add(Node node);  // returns its number
  void name(int node, std::vector<Stage> stages) { nodes_.at(node).stages = std::move(stages); }
  void finish();

  size_t size() const { return nodes_.size(); }
  const Node& operator[](int node) const { return nodes_[node]; }
  // In order, those of a block's nodes that a stage or a state depends on.
  std::span<const int> block(int index) const;
  int find(int key) const;  // -1 if there is none

 private:
  void find_owners(std::span<const int> block);
  void find_loops(std::span<const int> block);

  std::vector<Node> nodes_;
  std::vector<std::vector<int>> blocks_;
  std::unordered_map<int, int> by_key_;
};

}  // namespace firstdiff::reference::traced
