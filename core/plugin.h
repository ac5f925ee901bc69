// Puts a C++ Engine behind the C ABI:
//
//   const fd_plugin* firstdiff_plugin() { return firstdiff::export_plugin(&create_engine); }
#pragma once

#include <memory>
#include <string>

#include "core/engine.h"

namespace firstdiff {

using EngineFactory = std::unique_ptr<Engine> (*)(const EngineConfig&);

// One plugin per shared object. `faults` is JSON.
const fd_plugin* export_plugin(EngineFactory create, std::string faults = "[]");

// For an engine that has none. Throws InputError.
void refuse_options(const EngineConfig& config);

// The strings' own pointers, then null.
std::vector<const char*> c_strings(const std::vector<std::string>& strings);

// An Op in the ABI's form. It borrows from the Op.
class AbiOp {
 public:
  explicit AbiOp(const Op& op);
  AbiOp(const AbiOp&) = delete;
  AbiOp& operator=(const AbiOp&) = delete;
  const fd_op* get() const { return &op_; }

 private:
  Tokens seqs_, lengths_, tokens_;
  fd_op op_;
};

Op from_abi(const fd_op& op);

}  // namespace firstdiff
