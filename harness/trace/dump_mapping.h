// A dump folder's mapping.json: an engine's own names and axis orders. docs/dumps.md describes it.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/stage.h"

namespace firstdiff {

// A stage's axes as a file has them, outermost first, as indices into StageInfo::axes. Empty if not declared.
using AxisOrder = std::vector<int>;

class Mapping {
 public:
  static constexpr const char* kFile = "mapping.json";

  // A folder without the file has the empty mapping. Throws InputError. `table` must outlive this;
  // without one, any layer may have any stage.
  Mapping(const std::filesystem::path& folder, const Schema* table);

  bool ignores(std::string_view name) const;
  // Takes the engine's names and firstdiff's. Throws InputError, naming only the cause.
  TensorId tensor(const std::string& name) const;
  AxisOrder axes(Stage stage) const;

 private:
  void add_name(const std::string& name, const std::string& target, const std::string& origin);
  [[noreturn]] void refuse_unknown(const std::string& name) const;

  const Schema* table_;
  std::map<std::string, TensorId> exact_;
  std::map<std::string, Stage> patterns_;  // each has the placeholder once
  std::map<Stage, AxisOrder> axes_;
  std::vector<std::string> ignored_;
};

}  // namespace firstdiff
