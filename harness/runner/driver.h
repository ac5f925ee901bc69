// An engine as the recorder sees it, whichever process it runs in.
#pragma once

#include <set>

#include "core/engine.h"
#include "harness/trace/cause.h"

namespace firstdiff {

// The engine crashed, hung, failed or broke the ABI's rules.
class EngineFailure : public std::runtime_error {
 public:
  EngineFailure(Cause cause, const std::string& message) : std::runtime_error(message), cause(cause) {}
  Cause cause;
};

class Driver {
 public:
  // Like Sink, but nothing that it is given has been checked against the model.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void tensor(int seq, const std::string& name, const TensorView& value) = 0;
    virtual void recomputed(int position) = 0;
    virtual void did(const Op& op) = 0;
    virtual void token(int32_t token) = 0;
  };

  virtual ~Driver() = default;

  // Sends the op's tensors, then the states of every sequence in use: an idle one's must not have changed.
  // Throws EngineFailure.
  virtual void apply(const Op& op, Listener& listener) = 0;
};

// A sequence is in use from the first op that names it.
inline void mark_in_use(const Op& op, std::set<int>& sequences) {
  if (op.kind != OpKind::eval) sequences.insert(op.seq);
  for (const Piece& piece : op.pieces) sequences.insert(piece.seq);
}

}  // namespace firstdiff
