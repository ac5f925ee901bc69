// The long scenarios. An edge is a length past which a model or an engine takes another path. Engines have
// different code for an edge that falls inside a prefill, between two pieces of a prompt, and between two
// decode steps, and a sequence passes an edge only once. So each kind of edge has three scenarios.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "harness/scenario/recipe.h"

namespace firstdiff {
namespace {

using Edges = std::set<int>;

constexpr int kLargestPage = 256, kLargestBlock = 2048;
constexpr int kAround = 2;  // decode steps on each side of an edge

// The tokens that follow an edge. A window that is ignored changes attention by the share of the keys that it
// should hide, so they grow with the edge. They are odd, and so fill no tile.
int tail_after(int edge) { return std::clamp(edge / 16, 16, kLargestPage) / 2 * 2 + 3; }

// Sequence 0, by the lengths that it reaches.
class Walk {
 public:
  explicit Walk(Script& script) : script_(script) {}

  Walk& prefill_to(int length) {
    if (length > length_) script_.eval(0, length - length_);
    return reach(length);
  }
  Walk& decode_to(int length) {
    script_.decode(0, length - length_);
    return reach(length);
  }
  Walk& decode_across(int edge) { return prefill_to(edge - kAround).decode_to(edge + kAround); }
  // In pieces that start on no page's edge, and whose scores an engine without tiles can still hold.
  Walk& feed_to(int length) {
    constexpr int kPiece = 3999;
    while (length_ < length) prefill_to(std::min(length, length_ + kPiece));
    return *this;
  }
  // Reads in both phases what the steps before have stored.
  void finish() { prefill_to(length_ + kLastPiece).decode_to(length_ + kAround); }

  static constexpr int kLastPiece = 5;

 private:
  Walk& reach(int length) {
    length_ = std::max(length_, length);
    return *this;
  }

  Script& script_;
  int length_ = 0;
};

// The length of each of the three scenarios whose last edge this is.
int length_past(int edge) { return edge + tail_after(edge) + Walk::kLastPiece + kAround; }

bool fits(int edge, const ModelLengths& model) {
  return model.max_context == 0 || length_past(edge) + kSparePositions <= model.max_context;
}

// Pages, micro-batches and tiles are powers of two. So are the last positions of bf16 and f16: 256 and 2,048.
Edges block_edges(const ModelLengths& model) {
  Edges edges;
  for (int edge = 16; edge <= kLargestBlock && (edge <= kLargestPage || fits(edge, model)); edge *= 2)
    edges.insert(edge);
  return edges;
}

// Where that is cheap, a ring goes round twice, and chunked attention reaches its third chunk.
Edges window_edges(const ModelLengths& model) {
  Edges edges;
  for (const int window : model.windows) {
    edges.insert(window);
    if (window <= kLargestBlock / 2 && fits(2 * window, model)) edges.insert(2 * window);
  }
  return edges;
}

Edges context_edges(const ModelLengths& model) {
  return {model.original_contexts.begin(), model.original_contexts.end()};
}

struct EdgeKind {
  std::string_view name, what;
  Edges (*edges)(const ModelLengths&);
  std::string_view if_none;
};

constexpr std::array kEdgeKinds{
    EdgeKind{"blocks", "each power of two from 16 to 2,048", block_edges, ""},
    EdgeKind{"window", "the model's window", window_edges, "the model has no sliding or chunked window"},
    EdgeKind{"context", "the model's original context", context_edges,
             "the model states no original context"}};

struct Crossing {
  std::string_view name, where;
  void (*cross)(Walk&, int edge);
};

constexpr std::array kCrossings{
    Crossing{"prefill", "within one prefill", [](Walk&, int) {}},
    Crossing{"pieces", "between two pieces", [](Walk& walk, int edge) { walk.prefill_to(edge); }},
    Crossing{"decode", "in decode", [](Walk& walk, int edge) { walk.decode_across(edge); }}};

void cross_edges(const EdgeKind& kind, const Crossing& crossing, Script& s, const Recipe::Context& c) {
  constexpr int kFarthest = 1 << 19;  // a scenario may have twice as many tokens
  const ModelLengths& model = c.options.lengths;
  const Edges edges = kind.edges(model);
  if (edges.empty()) {
    s.scenario.left_out =
        model.is_known ? kind.if_none : "without a reference, the model's own edges are not known";
    return;
  }
  const int last = *edges.rbegin();
  if (last > kFarthest) {
    s.scenario.left_out = fmt::format("its edge at {} tokens is past the limit of {}", last, kFarthest);
    return;
  }
  Walk walk(s);
  for (const int edge : edges) crossing.cross(walk, edge);
  walk.prefill_to(last + tail_after(last)).finish();
}

// In the first batch, token 512 falls in the long piece and token 1,024 in the short one after it. In
// the second, a long piece on top of a state stands between single tokens.
void long_and_short(Script& s, const Recipe::Context&) {
  s.batch({{0, 3}, {1, 1015}, {2, 40}}).batch({{0, 1}, {1, 1}, {2, 1}});
  s.batch({{1, 1}, {2, 600}, {0, 1}}).batch({{1, 6}, {3, 2}});
  for (int step = 0; step < 3; ++step) s.batch({{0, 1}, {1, 1}, {2, 1}, {3, 1}});
}

// Equal terms do not cancel, so a sum grows with the length. In f16 it stands still at 2,048 times its term.
void one_token(Script& s, const Recipe::Context& c) {
  const int last = *block_edges(c.options.lengths).rbegin();
  Walk(s).prefill_to(last + tail_after(last)).finish();
  const int32_t token = s.below(c.vocab);
  for (Op& op : s.scenario.steps) std::ranges::fill(op.pieces[0].tokens, token);
}

// The engine cuts the prompts itself. Its output passes 1,024, and the second prompt leaves the first just
// after 512.
void generate_past_blocks(Script& s, const Recipe::Context&) {
  const Tokens prompt = s.tokens(1022);
  Tokens other(prompt.begin(), prompt.begin() + 530);
  other[515] = other[515] == 0 ? 1 : 0;
  s.generate(0, prompt, 5).generate(0, other, 2);
}

// After their own edge, these two cross the next multiples of 256 in the other two ways.
void past_8192(Script& s, const Recipe::Context&) {
  Walk(s).prefill_to(8195).prefill_to(8448).decode_across(8704).finish();
}

void past_32768(Script& s, const Recipe::Context&) { Walk(s).feed_to(33024).decode_across(33280).finish(); }

// f16's largest value is 65,504, and from 65,520 on it rounds to infinity. Sixteen bits count to 65,535.
void past_65536(Script& s, const Recipe::Context&) { Walk(s).feed_to(65504).decode_across(65536).finish(); }

}  // namespace

std::vector<Recipe> long_recipes() {
  std::vector<Recipe> all;
  for (const EdgeKind& kind : kEdgeKinds) {
    for (const Crossing& crossing : kCrossings) {
      all.push_back({{fmt::format("{}-{}", kind.name, crossing.name),
                      fmt::format("crosses {} {}", kind.what, crossing.where)},
                     std::bind_front(cross_edges, kind, crossing),
                     "long"});
    }
  }
  const std::vector<Recipe> rest{
      {{"blocks-batch", "batches of pieces from 1 to 1,015 tokens"}, long_and_short, "long"},
      {{"blocks-generate", "generate past 1,024 tokens, then from a prompt that shares 515"},
       generate_past_blocks,
       "long"},
      {{"one-token", "the same token 2,186 times, so that sums and states grow"}, one_token, "long"},
      {{"past-8192", "a prefill of 8,195 tokens, then pieces and decode steps"}, past_8192, "longest"},
      {{"past-32768", "33,289 tokens, mostly in pieces of 3,999"}, past_32768, "longest"},
      {{"past-65536", "65,545 tokens, past f16's largest value"}, past_65536, "longest"},
  };
  all.insert(all.end(), rest.begin(), rest.end());
  return all;
}

}  // namespace firstdiff
