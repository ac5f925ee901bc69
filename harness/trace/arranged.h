// From the tensors as an engine wrote them to the schema's: joined ones are taken apart, and axes and rotary
// pairs are put in order. No value changes.
#pragma once

#include "core/error.h"
#include "harness/trace/dump_layout.h"
#include "harness/trace/trace.h"

namespace firstdiff {

struct SentTensor {
  int event = 0, seq = 0;
  Joint joint;
  Shape shape;
};

// A trace whose names have been looked up, and no more.
class SentTrace {
 public:
  class Reader {
   public:
    virtual ~Reader() = default;
    // Values of the flattened tensor, which are valid until the next call.
    virtual TensorView values(size_t tensor, int64_t first, int64_t count) = 0;
    // As in Trace::Reader, or nothing if the tensors would have to be compared.
    virtual std::optional<std::vector<Trace::Rows>> changed_rows(size_t /*tensor*/, int64_t /*width*/) {
      return std::nullopt;
    }
  };

  virtual ~SentTrace() = default;
  virtual std::unique_ptr<Reader> reader() const = 0;  // for one thread
  virtual std::filesystem::path file(std::optional<int> event = {}) const = 0;
  virtual InputError refusal(size_t tensor, const std::string& cause) const = 0;
  int tokens_of(const SentTensor& tensor) const;  // that its sequence evaluated in its event

  TraceHeader header;
  std::vector<SentTensor> tensors;
  bool shows_order = true;  // a trace file has its schema's shapes, whatever the order of the values
};

// Throws InputError.
std::shared_ptr<const SentTrace> as_sent(std::shared_ptr<const Trace> trace, const Mapping& mapping);

// What an engine's tensor is to be recorded as: its parts under firstdiff's names, or nothing if it is
// ignored. Axes and pairs stay in the engine's order. Throws InputError, naming only the cause.
std::vector<NamedPart> as_recorded(const Mapping& mapping, const std::string& name, const TensorView& value);

using Shares = std::map<TensorId, Share>;

// How each part of a tensor is read. Throws InputError, naming only the tensor and the cause.
std::vector<Layout> layouts_of(const SentTrace& sent, const SentTensor& tensor, const OwnLayout& layout,
                               const Shares& shares);

class ArrangedTrace : public Trace {
 public:
  // It has the tensors that `shares` lists, in those shapes. With no model it has all, in the shapes in which
  // they are stored. Throws InputError.
  ArrangedTrace(std::shared_ptr<const SentTrace> sent, const Mapping& mapping, Shares shares);

  const Share& share(TensorId id) const { return shares_.at(id); }

  Tensor read(const TensorKey& key) const override { return reader()->read(key); }
  std::unique_ptr<Reader> reader() const override;
  std::filesystem::path file(std::optional<int> event) const override { return sent_->file(event); }

 private:
  struct Entry {
    size_t tensor = 0, part = 0;  // among those that were sent
    std::optional<Layout> layout;
    bool last_row = false;
  };

  class Arranger;

  void add(size_t index, const Mapping& mapping);

  std::shared_ptr<const SentTrace> sent_;
  Shares shares_;
  RotarySpans permuted_;  // where the engine has the other order of pairs
  std::map<TensorKey, Entry> entries_;
};

// For an engine with one rank. With `only`, the other tensors are left out.
Shares whole_shares(const SentTrace& sent, const Schema* table, std::optional<TensorId> only = {});

}  // namespace firstdiff
