// A layer is written once. Three hooks turn it into a free run, a noisy replay of an engine, or a rival
// hypothesis about what an engine computed.
#pragma once

#include <climits>
#include <stdexcept>
#include <string_view>
#include <variant>
#include <vector>

#include "core/stage.h"
#include "reference/formulas.h"
#include "reference/linalg/weights.h"

namespace firstdiff::reference {

// A stage, or a named value on the way to one.
struct Site {
  Stage stage;
  std::string_view part;
  int64_t branch = 0;  // tells apart the products of different experts, for Rounding alone

  static constexpr int kUnshared =
      -1;  // the branch of a product or a ReLU whose rows differ from lane to lane

  Site(Stage stage, std::string_view part = {}, int64_t branch = 0)
      : stage(stage), part(part), branch(branch) {}
  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 takes the generated comparison with 0 for a pointer
  auto operator<=>(const Site&) const = default;
};

// Consecutive tokens of one sequence, among the rows of a pass. There may be none.
struct Segment {
  int id = 0;  // for the hooks
  Index first = 0;
  Index rows = 0;
  Index position = 0;           // of its first token
  Index before = 0, after = 0;  // the rows of a long step that other passes take
  bool appends = false;         // its caches' older rows need no replay: see Taps::append
  bool goes_on = false;         // it appends to the caches of the segment before, which appends too

  Index step_start() const { return position - before; }
  Index step_end() const { return position + rows + after; }
};

// Each row's choice among the columns of its scores.
struct Routing {
  int count = 0;  // of columns in a choice
  Flags taken;
  Flags evaluated;  // the branches to compute, which include those taken
  Matrix weights;   // of each branch if it were taken, up to a factor that a row shares
  Groups groups;
};

// The same in a traced model, where nothing is known of what follows the choice.
struct Contest {
  using Key = std::pair<int, int>;  // the same in every evaluation of the segment

  Key key;
  const Matrix& scores;
  Picks picks;
  std::vector<Index> tokens;  // by row: its token's row in the pass, or -1
};

// The part of a site whose value has a row for each token that one branch was given.
constexpr std::string_view kBranchOutput = "each expert's output";

// Sees every stage, and keeps the states. Where `tap` or `store` returns true, it has put an engine's value
// in place of the computed one; but only a cache is read again after `store`, which may take the others.
class Taps {
 public:
  virtual ~Taps() = default;
  virtual bool tap(Stage stage, Matrix& value) = 0;
  virtual Matrix load(Stage state, const Segment& segment) = 0;  // no rows for a new sequence
  virtual bool store(Stage state, const Segment& segment, Matrix& value) = 0;
  // For a segment that appends, this takes the place of `load` and `store`, which would copy a long cache at
  // every step. It returns the whole cache, which is valid until the next segment's turn.
  virtual Block append(Stage, const Segment&, Matrix /*new rows*/) {  // NOLINT(*-value-param)
    throw std::logic_error("these taps cannot append");
  }
  // The pass's rows of a stage that StageInfo::read_later marks, from its own layer.
  virtual Matrix earlier(TensorId id) = 0;
  // May put an engine's choice in place of the best scores.
  virtual void route(Stage, const Matrix& /*scores*/, Routing&) {}
  virtual void branch(int /*column*/, const Matrix& /*result, for the rows that evaluate it*/) {}
  virtual void choose(Contest&) {}

  // False if nothing looks at the stage's own value, since `tap` or `store` will replace it with the
  // engine's. An operation may then hand over zeros. Without a segment, it is asked of all.
  virtual bool needs(Stage, const Segment* = nullptr) const { return true; }
  // A lazy reference computes and taps only the stages that are wanted, and the last of its block.
  virtual bool wants(Stage) const { return true; }
  // If set, nothing else need be computed, and `tap` replaces any other stage that is wanted.
  virtual std::optional<Stage> only() const { return std::nullopt; }
};

// One head's share of a run of tokens in the delta rule. `beta` has one column, and `decay` one or as
// many as `k`.
struct DeltaChunk {
  Index first;  // among the rows of the pass
  Block q, k, v, beta, decay;
  Block state;  // before the first token
};

// What a chunk's outputs, and the state after it, are off by.
struct ChunkError {
  Matrix output, state;
};

// Past this many positions, attention goes in tiles.
constexpr Index kLongCache = 256;

// One head's attention for some tokens, over the positions that they see.
struct Attended {
  Index row, column;  // of y, in the stage
  Block q, keys, values;
  Block scores, weights;  // before and after the softmax, as [token, position]
  Block y;
  double scale, softcap;
};

// Told of every place where an engine would round. As it stands, it is exact.
class Rounding {
 public:
  struct Values : std::span<double> {
    Values(std::span<double> values, Index tokens = 0) : span(values), tokens(tokens) {}
    Values(double* first, size_t count) : span(first, count) {}

    Index tokens = 0;  // if the values are one row for each token of the pass, their number
  };

  virtual ~Rounding() = default;
  virtual void stored(Site, Values) {}       // in the type of the site's stage
  virtual void accumulated(Site, Values) {}  // in the accumulator's type
  virtual void carried(Stage, Values) {}     // a running state, between two tokens
  virtual void cached(Stage, Matrix& /*a cache's new rows, which an engine may quantise*/) {}
  // A cache's last rows, which end with the segment's.
  virtual void stored_in_cache(Stage state, const Segment&, Eigen::Ref<Matrix> rows) {
    stored(state, elements(rows));
  }
  // The input of a product that the replay does not form as one, where an engine may quantise it.
  virtual void fed(Site, Matrix&) {}
  virtual void parameters(Site, Values) {}  // small weights
  virtual void angles(Site, Values) {}      // RoPE's frequencies and angles
  // One for each pair of a head, in order
  virtual void frequencies(Site site, Values f) { angles(site, f); }
  virtual void sine(Site, const Matrix& /*angles*/, Matrix& /*their sines or cosines*/) {}
  // 1 - exp(g), ln(1 + x) or 1 + tanh(x), whose error is a share of 1 rather than of the result
  virtual void near_one(Site, Values) {}
  virtual void activated(Site, Activation, const Matrix& /*input*/, Matrix& /*result*/) {}
  virtual void decays(Site, Values) {}  // results of exp that a scan multiplies its state by
  virtual void kink(Site, Matrix& /*what a ReLU is about to cut at zero*/) {}
  virtual void chunked(Site, Matrix& /*log_decay*/, const Segment&) {}
  // The most tokens that a kernel would solve the delta rule for at once, and the error of doing so.
  virtual Index chunk_length(Site) const { return INT_MAX; }
  virtual std::optional<ChunkError> solved_at_once(Site, const DeltaChunk&) { return std::nullopt; }
  // These two are for such a chunk in a traced model, where nothing says which token a row is for.
  virtual void stored_in_chunk(Site, Matrix&) {}
  virtual Matrix inverse(Site, const Block& unit_lower) { return inverse_of_unit_lower(unit_lower); }
  virtual Matrix dot(Site, const Block& a, const Block& b) { return times(a, b); }
  virtual Matrix dot_transposed(Site, const Block& a, const Block& b) { return times_transposed(a, b); }
  // S ← diag(w) S + kᵀv for one head of a recurrent state, and then q S unless q is empty. Each is one row,
  // of the token that is `row` among those of the pass.
  virtual Matrix update(std::span<double> S, Index row, const Block& w, const Block& k, const Block& v,
                        const Block& q);
  virtual void positive_sum(Site, double& /*total*/, std::span<const double> /*terms*/) {}
  virtual void attended(const Attended&) {}
  virtual bool skips_attention() const { return false; }  // since a tap replaces it, or nothing needs it
  virtual std::optional<DType> weight_type(Site) const { return std::nullopt; }
  // W x, without the bias. It may be left out, as a matrix of no columns, where a tap will replace it.
  virtual Matrix product(Site site, const Linear& linear, const Matrix& x) {
    return Weights{linear.weight, weight_type(site)}.apply(x);
  }
};

struct Result {
  Matrix& value;
  const Matrix& input;  // of the operation that made it
};

struct Product {
  Linear& linear;
  Matrix& input;
};

// A table whose rows are about to be read.
struct Lookup {
  TensorView& table;
};

struct TermNames {
  std::string_view a = "the first term", b = "the second term";
};

struct Terms {
  Matrix& a;
  Matrix& b;
  TermNames names;
};

// Row t of the segment attends to positions [begin[t], end[t]) of a cache with `length` rows.
struct Mask {
  const Segment& segment;
  Index length;
  std::vector<Index> begin, end;
  Index reach = 0;       // the model's sliding window, which `begin` follows; 0 for none
  Index padding = 0;     // zero keys and values past the end that are seen as well
  bool chunked = false;  // the window does not slide, but starts at the last multiple of `reach`
};

// What a recurrence multiplies its state by, one row for each token.
struct Decay {
  Matrix& value;
};

// One row of scores, on its way into a softmax.
struct Softmax {
  std::span<double> scores;
  bool done = false;  // an edit has put the weights in their place
};

// A number of the model that is no weight. An engine may hold it as an activation.
struct Constant {
  enum Kind { factor, cap };

  Kind kind;
  double& value;
};

// A wrong turn that a mixer knows how to take. The site's part describes it.
struct Departure {
  enum Kind { order, function, term, layout, mapping, scale, state };
  Kind kind;
  bool taken = false;
};

struct StateRead {
  const Segment& segment;
  Matrix& value;
};

struct StateWritten {
  const Segment& segment;
  Matrix& value;
};

// May change any setting or value before the layer uses it.
class Edits {
 public:
  using Subject =
      std::variant<Result*, Terms*, Product*, Lookup*, Normalisation*, Rotation*, Activation*, Slice*,
                   HeadMap*, Mask*, Softmax*, Constant*, Decay*, Departure*, StateRead*, StateWritten*>;

  virtual ~Edits() = default;
  virtual void edit(Site site, Subject subject) = 0;
};

// The subject, if it is a T.
template <class T>
T* as(Edits::Subject subject) {
  T** found = std::get_if<T*>(&subject);
  return found ? *found : nullptr;
}

}  // namespace firstdiff::reference
