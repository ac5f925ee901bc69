// The C++ face of an engine. abi/firstdiff_engine.h defines each operation; plugin.h maps one onto the other.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/abi/firstdiff_engine.h"
#include "core/schema.h"
#include "core/tensor.h"

namespace firstdiff {

using Tokens = std::vector<int32_t>;

enum class OpKind { eval, reset, fork, save, restore, rollback, generate };  // as fd_op_kind

struct Piece {
  int seq = 0;
  Tokens tokens;

  bool operator==(const Piece&) const = default;
};

// Asks for a rectangular batch: each piece is filled up to `width` with tokens that must change nothing.
struct Padding {
  enum Side { none, left, right };

  Side side = none;
  int width = 0;  // no less than the longest piece

  bool operator==(const Padding&) const = default;
};

struct Op {
  OpKind kind = OpKind::eval;
  int seq = 0;                // unused by eval, whose pieces name their sequences
  int source = 0;             // fork: a sequence; save and restore: a snapshot; generate: 1 if it "follows"
  int count = 0;              // rollback: tokens to remove; generate: most tokens to produce
  std::vector<Piece> pieces;  // eval: one per sequence; generate: the prompt
  Tokens stop;                // generate
  std::string name;           // of a forward pass inside generate
  Padding padding;            // eval

  static Op eval(int seq, Tokens tokens) { return {.seq = seq, .pieces = {{seq, std::move(tokens)}}}; }
  bool operator==(const Op&) const = default;
};

struct EngineConfig {
  std::string model;
  DType precision = DType::bf16;
  int sequences = 1;
  int context = 0;
  bool taps = true;
  std::string fault;  // empty for none
  int fault_layer = -1;
  std::map<std::string, std::string> options;  // an engine refuses a key that it does not know
};

struct EngineInfo {
  std::string name;
  std::string device;
  fd_kernels kernels = FD_ON_CPU;
  std::string precision;  // JSON
  uint32_t capabilities = 0;
  int max_rollback = -1;
  std::vector<std::string> conventions;
};

struct SourceLine {
  std::string file;  // empty if not known
  int line = 0;
};

class Sink {
 public:
  virtual ~Sink() = default;
  virtual void tensor(int seq, TensorId id, const TensorView& value) = 0;
  // The same, with the place of the tap in the engine's source.
  virtual void tensor_at(int seq, TensorId id, const TensorView& value, const SourceLine& /*place*/) {
    tensor(seq, id, value);
  }
  virtual void recomputed(int /*position*/) {}
  virtual void did(const Op& /*op*/) {}
  virtual void token(int32_t /*token*/) {}
};

class Engine {
 public:
  virtual ~Engine() = default;
  virtual EngineInfo info() const = 0;
  virtual void apply(const Op& op, Sink& sink) = 0;
  // Sends every state of a sequence. It may be called from inside Sink::did.
  virtual void states(int seq, Sink& sink) = 0;
};

// With InputError, these become the statuses of the C ABI. std::bad_alloc is FD_UNAVAILABLE too, and any
// other exception is FD_ERROR.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class AdapterError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class NoProgress : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace firstdiff
