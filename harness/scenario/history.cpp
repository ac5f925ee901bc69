#include "harness/scenario/history.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <span>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/text.h"

namespace firstdiff {
namespace {

// Why a generate step stopped in the wrong place, if it did.
std::string ending_mistake(const Event& event) {
  const Tokens& made = event.generated;
  const auto stop = std::ranges::find_first_of(made, event.op.stop);
  if (made.empty()) return "generate returned no token";
  if (std::ssize(made) > event.op.count) {
    return fmt::format("generate returned {} tokens, past its limit of {}", made.size(), event.op.count);
  }
  if (stop < made.end() - 1) return fmt::format("generate went on after stop token {}", *stop);
  if (stop == made.end() && std::ssize(made) < event.op.count) {
    return fmt::format("generate ended after {} of {}, without a stop token", made.size(),
                       counted(event.op.count, "token"));
  }
  return {};
}

}  // namespace

int longest_piece(const Op& op) {
  size_t longest = 0;
  for (const Piece& piece : op.pieces) longest = std::max(longest, piece.tokens.size());
  return static_cast<int>(longest);
}

int History::head(int seq) const {
  const auto found = heads_.find(seq);
  return found == heads_.end() ? kEmpty : found->second;
}

Tokens History::tokens(int node) const {
  Tokens all(length(node));
  for (; node != kEmpty; node = nodes_[node].parent) {
    std::ranges::copy(nodes_[node].tokens, all.begin() + nodes_[node].position);
  }
  return all;
}

bool History::descends_from(int node, int ancestor) const {
  while (node > ancestor) node = nodes_[node].parent;
  return node == ancestor;
}

void History::check(const Event& event) const {
  const Op& op = event.op;
  const auto check_seq = [](int seq) {
    if (seq < 0 || seq >= kMaxSequences) {
      throw InputError(fmt::format("sequence {} is outside 0 to {}", seq, kMaxSequences - 1));
    }
  };
  const auto check_tokens = [&](const Tokens& tokens) {
    for (const int32_t token : tokens) {
      if (token < 0 || token >= vocab_) {
        throw InputError(fmt::format("token {} is outside the vocabulary of {} tokens", token, vocab_));
      }
    }
  };
  check_seq(op.seq);
  check_tokens(op.stop);
  check_tokens(event.generated);
  std::set<int> batched;
  for (const Piece& piece : op.pieces) {
    check_seq(piece.seq);
    check_tokens(piece.tokens);
    if (piece.tokens.empty()) throw InputError(fmt::format("sequence {} is given no tokens", piece.seq));
    if (!batched.insert(piece.seq).second)
      throw InputError(fmt::format("sequence {} is in the batch twice", piece.seq));
  }
  if (op.kind == OpKind::eval && op.pieces.empty()) throw InputError("the batch is empty");
  if (op.padding.side != Padding::none &&
      (op.padding.width < longest_piece(op) || op.padding.width > limits::kTokens)) {
    throw InputError(fmt::format("the width must be from {}, the longest piece, to {}, not {}",
                                 longest_piece(op), limits::kTokens, op.padding.width));
  }
  if (op.kind == OpKind::fork && (op.source == op.seq || !heads_.contains(op.source))) {
    throw InputError(fmt::format("sequence {} cannot be forked from sequence {}, which is {}", op.seq,
                                 op.source, op.source == op.seq ? "itself" : "not in use"));
  }
  if (op.kind == OpKind::restore && !snapshots_.contains({event.inner, op.source})) {
    throw InputError(fmt::format("snapshot {} was never saved", op.source));
  }
  if (op.kind == OpKind::rollback && (op.count < 1 || op.count > length(head(op.seq)))) {
    throw InputError(fmt::format("cannot roll back {} of the {} of sequence {}", op.count,
                                 counted(length(head(op.seq)), "token"), op.seq));
  }
  if (op.kind == OpKind::generate && event.inner) throw InputError("generate cannot be part of generate");
  if (op.kind == OpKind::generate && op.count < 1) throw InputError("max_tokens must be 1 or more");
}

void History::grow(Node::Kind kind, const Event& event, int seq, int parent, Tokens tokens) {
  if (kind == Node::copy && !(observed_ && observed_(events_, seq))) {
    heads_[seq] = parent;
    return;
  }
  tokens_ += std::ssize(tokens);
  if (tokens_ > limits::kReplayedTokens) {
    throw InputError(fmt::format("with those that rollbacks run again, the steps have over {} tokens",
                                 limits::kReplayedTokens));
  }
  nodes_.push_back({kind, events_, event.step, seq, parent, head(seq), length(parent), std::move(tokens)});
  heads_[seq] = size() - 1;
}

void History::roll_back(const Event& event) {
  const int current = head(event.op.seq);
  const int target = length(current) - event.op.count;
  const int from = std::clamp(event.recomputed_from.value_or(target), 0, target);
  int ancestor = current;
  Tokens reversed;
  for (; length(ancestor) > from; ancestor = nodes_[ancestor].parent) {
    const Node& node = nodes_[ancestor];
    const int kept = std::clamp(target - node.position, 0, node.rows());
    reversed.insert(reversed.end(), node.tokens.rend() - kept, node.tokens.rend());
  }
  grow(Node::replay, event, event.op.seq, ancestor, {reversed.rbegin(), reversed.rend()});
}

void History::finish_generate(const Event& event) {
  const int seq = event.op.seq;
  const Tokens& prompt = event.op.pieces.at(0).tokens;
  Tokens wanted = prompt;  // all that had to be evaluated: the last token need not be
  if (!event.generated.empty())
    wanted.insert(wanted.end(), event.generated.begin(), event.generated.end() - 1);
  if (!inside_generate_) grow(Node::replay, event, seq, kEmpty, wanted);

  const Tokens evaluated = tokens(head(seq));
  const auto [want, got] = std::ranges::mismatch(wanted, evaluated);
  std::string mistake = ending_mistake(event);
  if (want != wanted.end() && !event.generated.empty()) {
    mistake =
        got == evaluated.end()
            ? fmt::format("generate evaluated {} where its prompt and output need {}",
                          counted(std::ssize(evaluated), "token"), wanted.size())
            : fmt::format(
                  "generate evaluated token {} at position {}, where its prompt and output have token {}",
                  *got, want - wanted.begin(), *want);
  }
  if (!mistake.empty()) {
    missteps_.push_back({event.step, seq, event.generated.empty(), mistake});
    return;
  }
  int node = head(seq);
  for (int i = static_cast<int>(event.generated.size()) - 1; i >= 0; --i) {
    const int position = static_cast<int>(prompt.size()) - 1 + i;
    while (nodes_[node].position > position) node = nodes_[node].parent;
    // A loop may start again and run all its tokens anew, as Phi-3's does when its RoPE changes. An earlier
    // token was still chosen from the pass that ended there.
    int chooser = node;
    for (int n = node - 1; n >= 0 && nodes_[n].step == event.step && nodes_[chooser].length() > position + 1;
         --n) {
      const Node& pass = nodes_[n];
      if (pass.kind == Node::eval && pass.seq == seq && pass.length() == position + 1 &&
          std::ranges::equal(tokens(n), std::span(wanted).first(position + 1)))
        chooser = n;
    }
    choices_.push_back({event.step, seq, chooser, position - nodes_[chooser].position, event.generated[i]});
  }
}

void History::add(const Event& event) {
  check(event);
  const Op& op = event.op;
  std::set<int> idle;
  for (const auto& [seq, node] : heads_) idle.insert(seq);
  idle.insert(op.seq);

  switch (op.kind) {
    case OpKind::eval:
      for (const Piece& piece : op.pieces) {
        grow(Node::eval, event, piece.seq, head(piece.seq), piece.tokens);
        idle.erase(piece.seq);
      }
      break;
    case OpKind::reset:
      grow(Node::copy, event, op.seq, kEmpty);
      break;
    case OpKind::fork:
      grow(Node::copy, event, op.seq, head(op.source));
      break;
    case OpKind::save:
      snapshots_[{event.inner, op.source}] = head(op.seq);
      break;
    case OpKind::restore:
      grow(Node::copy, event, op.seq, snapshots_.at({event.inner, op.source}));
      break;
    case OpKind::rollback:
      roll_back(event);
      break;
    case OpKind::generate:
      finish_generate(event);
      break;
  }
  const bool unchanged = op.kind == OpKind::save || (op.kind == OpKind::generate && inside_generate_);
  if (!unchanged) idle.erase(op.seq);
  for (const int seq : idle) grow(Node::copy, event, seq, head(seq));
  inside_generate_ = event.inner;
  ++events_;
}

}  // namespace firstdiff
