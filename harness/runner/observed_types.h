// The precision of an engine that declares none, from the tensors that it gives.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/tensor.h"
#include "harness/trace/precision.h"

namespace firstdiff {

// What such an engine has in EngineInfo::precision.
constexpr std::string_view kUndeclared = "null";

class ObservedTypes {
 public:
  void add(const StageInfo& stage, const TensorView& value);

  // No type in it is coarser than `asked`, which is what the engine was told to use, or finer than f32.
  Precision precision(DType asked) const;

 private:
  // The tensors that one key of a declaration covers.
  struct Group {
    DType coarsest = DType::f32;   // of the types in which they came
    std::map<DType, int> fitting;  // how many have each type as the coarsest that holds their values

    DType type() const;
  };

  std::map<std::string, Group> groups_;
};

}  // namespace firstdiff
