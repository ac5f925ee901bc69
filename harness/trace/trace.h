// What an engine did and the tensors that it showed, whichever way they were stored.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>

#include "harness/scenario/history.h"
#include "harness/trace/cause.h"
#include "harness/trace/precision.h"
#include "harness/trace/ranges.h"
#include "harness/trace/tap_places.h"

namespace firstdiff {

// A step that did not end.
struct Failure {
  int step = 0;
  int seq = 0;
  Cause cause = Cause::engine_error;
  std::string message;
};

// What the second run of a scenario with `repeat` showed. All empty if it had the same bits, or none was due.
struct SecondRun {
  std::optional<Failure> failure;  // its first difference from the traced run
  std::optional<TensorId> tensor;  // that differed, in `event`
  int event = 0;
  std::string doubt;  // why it showed nothing either way
};

// One process of a parallel engine. Each of the pipeline's stages has `tp_size` tensor-parallel ranks.
struct Rank {
  int tp = 0, tp_size = 1;
  int pp = 0, pp_size = 1;
};

struct TraceHeader {
  std::string engine;
  std::string device;   // empty if not known
  std::string kernels;  // gpu, emulated, cpu or unknown
  Precision precision;
  std::vector<std::string> conventions;
  std::string fingerprint;  // of the model; empty if not known
  std::string scenario;
  int steps = 0;  // how many were planned
  std::vector<Event> events;
  std::optional<Failure> failure;
  SecondRun second_run;
  Schema schema;             // empty in a dump, and in a trace of release 0.1.0
  std::optional<Rank> rank;  // if a dump's manifest gives it
  Ranges kept_steps;  // if only some were traced; of the others it has only the states that these start from
  TapPlaces taps;

  bool is_partial() const {
    return failure || events.empty() || events.back().step + 1 < steps || events.back().inner;
  }
};

struct TensorKey {
  int event = 0;
  int seq = 0;
  TensorId id;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 takes the generated comparison with 0 for a pointer
  auto operator<=>(const TensorKey&) const = default;
};

struct StoredRows {
  int64_t first = 0;
  TensorView values;
};

class Trace {
 public:
  struct Rows {
    int64_t first = 0, end = 0;

    bool operator==(const Rows&) const = default;
  };

  // It has buffers of its own, so each thread can use one. It is fastest layer by layer, in the order of
  // events. Where a function takes a `width`, it sees the tensor as rows of so many values, whatever its
  // shape.
  class Reader {
   public:
    explicit Reader(const Trace& trace) : trace_(trace) {}
    virtual ~Reader() = default;

    virtual Tensor read(const TensorKey& key);
    // Some rows, as [count, width]. The others are not read, so a long step need not fit in memory. Rows past
    // the tensor's end are zero.
    Tensor read_rows(const TensorKey& key, int64_t width, int64_t first, int64_t count);
    // From 1 to `most` rows, as many as are quick to get. They are valid until the reader's next use.
    virtual TensorView view_rows(const TensorKey& key, int64_t width, int64_t first, int64_t most);
    // The rows of a state that are new or have other bits since the previous event that has the same name and
    // sequence, in order. A trace file knows them; a dump has to compare the two.
    virtual std::vector<Rows> changed_rows(const TensorKey& key, int64_t width);
    // The rows that may differ from those at that event, in order: all rows of an activation. They are valid
    // until the reader's next use.
    std::vector<StoredRows> read_changes(const TensorKey& key);

   protected:
    // Values of the flattened tensor, which has them all. There may be none. The result's shape is not used.
    virtual Tensor read_values(const TensorKey& key, int64_t first, int64_t count) = 0;
    std::optional<TensorKey> previous(TensorKey key) const;

   private:
    const Trace& trace_;
    Tensor viewed_;
    std::vector<Tensor> changes_;
  };

  virtual ~Trace() = default;

  const TraceHeader& header() const { return header_; }
  const std::map<TensorKey, Shape>& shapes() const { return shapes_; }
  bool has(const TensorKey& key) const { return shapes_.contains(key); }

  virtual Tensor read(const TensorKey& key) const = 0;  // for one thread at a time
  // A trace whose `read` keeps anything between calls must override this.
  virtual std::unique_ptr<Reader> reader() const;
  // The file that holds an event's tensors, or with no event, the steps.
  virtual std::filesystem::path file(std::optional<int> event = {}) const = 0;

  // Whether an activation is the exact sum of what several ranks hold, which the engine rounds as it adds.
  virtual bool is_sum(TensorId) const { return false; }
  // For each element of such a sum, a value whose one rounding errs as much as all of those do. Any thread
  // may call it.
  virtual Tensor size_of_terms(const TensorKey&) const { return {}; }

 protected:
  TraceHeader header_;
  std::map<TensorKey, Shape> shapes_;
};

// Values of a flattened tensor that can only be read in whole rows of `width`, by read(first row, rows).
Tensor values_among_rows(int64_t width, int64_t first, int64_t count,
                         const std::function<Tensor(int64_t, int64_t)>& read);

// The same rows in order, with those that overlap or touch joined, and none from `end` on.
std::vector<Trace::Rows> merged(std::vector<Trace::Rows> rows, int64_t end);

// One of an engine's tensors, or a part of it, under firstdiff's name.
struct NamedPart {
  std::string name;
  TensorView value;
  std::shared_ptr<const Tensor> copy;  // holds the values, unless they are the engine's own bytes
};

// Receives a trace as it is made. For each tensor name and sequence, events come in order.
class TraceSink {
 public:
  virtual ~TraceSink() = default;
  virtual void add(const TensorKey& key, const TensorView& value) = 0;
  // An activation of `total` rows, a run of them at a time. The runs come in order, and those of other
  // tensors may come between them. One whose last rows never come is left out. A file holds none of them in
  // memory; any other sink gets the whole tensor by `add`.
  virtual void add_rows(const TensorKey& key, int64_t first, int64_t total, const TensorView& rows);
  // Tensors of events that the header does not list are not part of the trace.
  virtual void finish(const TraceHeader& header) = 0;

 private:
  std::map<TensorKey, Tensor> unfinished_;
};

// A trace that is being opened in the background. It is called once, on any thread, waits for the
// trace, and throws InputError.
using Opening = std::function<std::unique_ptr<Trace>()>;

// The table, which must outlive the result, may be null as below.
Opening start_opening(const std::filesystem::path& path, const Schema* table);

// An HDF5 trace or a dump folder. Throws InputError.
std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const Schema& table);
// The same with no model. A dump's tensors then have the shapes in which they are stored.
std::unique_ptr<Trace> open_trace(const std::filesystem::path& path);

// Throws InputError, starting with `origin`, unless the name is a common one or the schema's. With no schema,
// it need only be well formed.
Stage stage_called(const std::string& name, const Schema* schema, const std::string& origin);

// What can be said of a tensor of a model that is not known, from its name and one of its shapes.
StageInfo stage_as_sent(TensorId id, const Shape& shape);

// What to add to the refusal of a name that looks like a PyTorch module's, if the schema is a built-in one.
std::string hint_for_module(std::string_view name, const Schema& schema);

// Throws InputError, naming only the cause, unless the model has a tensor of this name.
const StageInfo& stage_named(const std::string& name, const Schema& table);

Shape without_ones(Shape shape);

// How many rows a tensor has: an activation may have only its last. Throws InputError, naming only the tensor
// and the cause, if the shape cannot be that stage's after a piece of `tokens` tokens.
int64_t checked_rows(const StageInfo& stage, const Shape& shape, int tokens);

}  // namespace firstdiff
