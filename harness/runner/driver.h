// An engine as the recorder sees it, whichever process it runs in.
#pragma once

#include <set>

#include "core/engine.h"
#include "harness/runner/capture.h"
#include "harness/trace/cause.h"

namespace firstdiff {

// The engine crashed, hung, failed or broke the ABI's rules.
class EngineFailure : public std::runtime_error {
 public:
  EngineFailure(Cause cause, const std::string& message) : std::runtime_error(message), cause(cause) {}
  Cause cause;
};

// The engine could not be tested: it did not load, it ran out of memory, or its adapter failed.
class NoVerdict : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Driver {
 public:
  // Like Sink, but nothing that it is given has been checked against the model.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void tensor(int seq, const std::string& name, const TensorView& value,
                        const SourceLine& place) = 0;
    virtual void recomputed(int position) = 0;
    virtual void did(const Op& op) = 0;
    virtual void token(int32_t token) = 0;
  };

  virtual ~Driver() = default;

  // Sends the op's tensors, then, when they are due, the states of every sequence in use: an idle one's must
  // not have changed. Throws EngineFailure, AdapterError and Unavailable.
  virtual void apply(const Op& op, Listener& listener) = 0;
};

// Says after each event whose states to ask for. A sequence is in use from the first op that names it.
class StateSchedule {
 public:
  StateSchedule() = default;  // never
  // `kept` and `starts` are as a Capture's `steps` and `starts`.
  StateSchedule(int every, int steps, Ranges kept = {}, Ranges starts = {})
      : capture_{.states_every = every, .steps = std::move(kept), .starts = std::move(starts)},
        steps_left_(steps) {}

  const Capture& capture() const { return capture_; }
  int steps_left() const { return steps_left_; }

  std::set<int> after(const Op& op, bool inner) {
    if (op.kind != OpKind::eval) in_use_.insert(op.seq);
    for (const Piece& piece : op.pieces) in_use_.insert(piece.seq);
    const bool due = capture_.states_due(events_++, !inner && --steps_left_ == 0, step_, inner);
    step_ += inner ? 0 : 1;
    return due ? in_use_ : std::set<int>();
  }

 private:
  Capture capture_{.states_every = 0};
  int steps_left_ = 0, step_ = 0, events_ = 0;
  std::set<int> in_use_;
};

}  // namespace firstdiff
