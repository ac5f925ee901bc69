#include "harness/compare/alignment.h"

#include <fmt/format.h>

#include <climits>

#include "core/error.h"
#include "core/formats/limits.h"

namespace firstdiff {
namespace {

// Numbers every list of tokens that a sequence has held, in either trace.
class Prefixes {
 public:
  // By node: the number of its parent's tokens, then of the list after each of its own.
  std::vector<std::vector<int>> of(const History& history) {
    std::vector<std::vector<int>> all;
    for (const Node& node : history.nodes()) {
      std::vector<int> own{node.parent == kEmpty ? kEmpty : all[node.parent].back()};
      for (const int32_t token : node.tokens)
        own.push_back(numbers_.try_emplace({own.back(), token}, numbers_.size()).first->second);
      all.push_back(std::move(own));
    }
    return all;
  }

 private:
  std::map<std::pair<int, int32_t>, int> numbers_;
};

// The times that each trace came to one place.
struct Visits {
  struct Visit {
    int node, row;
  };
  std::vector<Visit> of_a;
  size_t by_b = 0;

  const Visit* next_for_b() {
    ++by_b;
    return of_a.empty() ? nullptr : &of_a[std::min(by_b, of_a.size()) - 1];
  }
};

std::string only_in(const Side& side, int n, int row) {
  const Node& node = side.history[n];
  return fmt::format("only {} evaluates token {} at position {} of sequence {}, in its step {}", side.label,
                     node.tokens[row], node.position + row, node.seq, node.step);
}

}  // namespace

Side::Side(const Trace& trace, std::string label) : trace(trace), label(std::move(label)), history(INT_MAX) {
  std::map<std::pair<int, int>, int> nodes;  // by event and sequence, for those that have tensors
  for (const auto& [key, shape] : trace.shapes())
    nodes.try_emplace(nodes.end(), {key.event, key.seq}, kEmpty);
  history = History(INT_MAX, [nodes](int event, int seq) { return nodes.contains({event, seq}); });
  for (const Event& event : trace.header().events) {
    try {
      history.add(event);
    } catch (const InputError& error) {
      throw InputError(trace.file(), fmt::format("step {}: {}", event.step, error.what()));
    }
  }
  for (int n = 0; n < history.size(); ++n) nodes[{history[n].event, history[n].seq}] = n;
  for (const auto& [key, shape] : trace.shapes()) {
    const int node = nodes.at({key.event, key.seq});
    if (node == kEmpty || key.id.layer >= limits::kLayers) {
      throw InputError(
          trace.file(key.event),
          node == kEmpty
              ? fmt::format("{} is for sequence {}, which is not in use", name_of(key.id), key.seq)
              : fmt::format("{} is over the limit of {} layers", name_of(key.id), limits::kLayers));
    }
    shapes.try_emplace(key.id, history.size()).first->second[node] = &shape;
  }
}

Alignment::Alignment(const Side& a, const Side& b)
    : overlaps(b.history.size()), a_states(b.history.size(), kEmpty) {
  Prefixes prefixes;
  const auto a_prefixes = prefixes.of(a.history), b_prefixes = prefixes.of(b.history);
  std::map<std::pair<int, int>, Visits> rows;                 // by sequence and prefix
  std::map<std::tuple<int, int, Node::Kind>, Visits> states;  // the same, and how it got there
  const auto evaluated = [](const Node& node) { return node.kind == Node::eval ? node.rows() : 0; };

  for (int n = 0; n < a.history.size(); ++n) {
    const Node& node = a.history[n];
    states[{node.seq, a_prefixes[n].back(), node.kind}].of_a.push_back({n, 0});
    for (int row = 0; row < evaluated(node); ++row)
      rows[{node.seq, a_prefixes[n][row + 1]}].of_a.push_back({n, row});
  }
  for (int n = 0; n < b.history.size(); ++n) {
    const Node& node = b.history[n];
    if (const auto* visit = states[{node.seq, b_prefixes[n].back(), node.kind}].next_for_b())
      a_states[n] = visit->node;
    for (int row = 0; row < evaluated(node); ++row) {
      const auto* visit = rows[{node.seq, b_prefixes[n][row + 1]}].next_for_b();
      Overlap* last = overlaps[n].empty() ? nullptr : &overlaps[n].back();
      if (!visit) {
        if (unmatched.empty()) unmatched = only_in(b, n, row);
      } else if (last && last->a_node == visit->node && last->b_row + last->rows == row) {
        ++last->rows;
      } else {
        overlaps[n].push_back({visit->node, visit->row, row, 1});
      }
    }
  }
  for (const auto& [place, visits] : rows) {
    if (visits.by_b == 0 && unmatched.empty())
      unmatched = only_in(a, visits.of_a[0].node, visits.of_a[0].row);
  }
}

}  // namespace firstdiff
