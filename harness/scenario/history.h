// Correct state depends only on a sequence's tokens. So whatever an engine is asked to do, the result is a
// tree of token histories, and one rule judges it: each node must follow from its parent.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "core/engine.h"

namespace firstdiff {

// Something that an engine did. A step is one event, except that a generate step is its inner events (the
// engine's own restores and forward passes) and then the generate event itself.
struct Event {
  int step = 0;
  Op op;
  bool inner = false;
  std::optional<int> recomputed_from;  // rollback: the position from which tokens were run again
  Tokens generated;                    // generate
};

int longest_piece(const Op& op);  // in tokens

constexpr int kEmpty = -1;  // the root: a sequence with no tokens

// One sequence after one event.
struct Node {
  enum Kind {
    eval,    // the tokens went through a forward pass, which may be tapped
    replay,  // the engine reached this state in a way that the trace does not show
    copy,    // no tokens: the state is the parent's, bit for bit
  };

  Kind kind = eval;
  int event = 0;
  int step = 0;
  int seq = 0;
  int parent = kEmpty;
  int before = kEmpty;  // what this sequence's slot held before the event
  int position = 0;     // the parent's length
  Tokens tokens;

  int rows() const { return static_cast<int>(tokens.size()); }
  int length() const { return position + rows(); }
};

// A token that an engine generated, and the row whose logits chose it.
struct Choice {
  int step = 0;
  int seq = 0;
  int node = 0;
  int row = 0;
  int32_t token = 0;
};

// A generate step whose passes or tokens do not follow from its request.
struct Misstep {
  int step = 0;
  int seq = 0;
  bool no_tokens = false;
  std::string message;
};

class History {
 public:
  static constexpr int kMaxSequences = 256;
  using Observed = std::function<bool(int event, int seq)>;

  // A copy gets a node of its own only where `observed` says that its state can be checked.
  explicit History(int vocab, Observed observed = nullptr) : vocab_(vocab), observed_(std::move(observed)) {}

  // Throws InputError, naming only the cause, if the event is impossible here.
  void add(const Event& event);

  const std::vector<Node>& nodes() const { return nodes_; }  // parents come first
  const Node& operator[](int node) const { return nodes_[node]; }
  int size() const { return static_cast<int>(nodes_.size()); }
  const std::vector<Choice>& choices() const { return choices_; }
  const std::vector<Misstep>& missteps() const { return missteps_; }

  int length(int node) const { return node == kEmpty ? 0 : nodes_[node].length(); }
  int head(int seq) const;  // the sequence's latest node
  Tokens tokens(int node) const;
  bool descends_from(int node, int ancestor) const;

 private:
  void check(const Event& event) const;
  void grow(Node::Kind kind, const Event& event, int seq, int parent, Tokens tokens = {});
  void roll_back(const Event& event);
  void finish_generate(const Event& event);

  int vocab_;
  Observed observed_;
  int events_ = 0;
  int64_t tokens_ = 0;  // in all the nodes
  bool inside_generate_ = false;
  std::vector<Node> nodes_;
  std::map<int, int> heads_;
  std::map<std::pair<bool, int>, int> snapshots_;  // by whether generate made it, and number
  std::vector<Choice> choices_;
  std::vector<Misstep> missteps_;
};

}  // namespace firstdiff
