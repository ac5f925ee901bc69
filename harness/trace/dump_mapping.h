// A mapping: an engine's own names and layouts. It is a dump folder's mapping.json, or the file that
// --mapping names. docs/mapping.md describes it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "harness/trace/shares.h"

namespace firstdiff {

// A stage's axes as a file has them, outermost first, as indices into StageInfo::axes. Empty if not declared.
using AxisOrder = std::vector<int>;

// Of the R channels that RoPE turns, pair m is (m, m + R/2) or (2m, 2m + 1).
enum class Pairs { halves, interleaved };

// Where a tensor has such channels, before or after they are turned.
struct RotarySpan {
  int64_t period = 0;  // they come again after so many channels, which is usually a head
  int64_t first = 0, pairs = 0;
  Pairs order = Pairs::halves;  // the model's
};
using RotarySpans = std::map<TensorId, RotarySpan>;

// What a mapping needs of the model, which must outlive it. Without a table, any layer may have any stage.
struct MappedModel {
  const Schema* table = nullptr;
  std::function<const RotarySpans&()> rotary;  // it takes some work, so it is asked only where it is needed
};

// What several ranks hold of a tensor.
enum class Join { replica, split, sum };

// The keys of a mapping that say where values lie, and which a diagnosis may find for itself.
struct OwnLayout {
  std::map<Stage, AxisOrder> axes;
  std::optional<Pairs> pairs;  // in every stage, unless `pairs_by_stage` has it
  std::map<Stage, Pairs> pairs_by_stage;
  std::map<std::string, Join> joins;  // by a stage's name, or a whole tensor name

  AxisOrder axes_of(const StageInfo& stage) const;
  std::optional<Pairs> pairs_of(Stage stage) const;
  std::optional<Join> join_of(TensorId id) const;
  bool operator==(const OwnLayout&) const = default;
};

// One line of JSON, with each key that is not empty in either. Laid over `before`, it gives `layout`.
std::string to_json_text(const OwnLayout& layout, const OwnLayout& before, const Schema& table);

class Mapping {
 public:
  static constexpr const char* kFile = "mapping.json";

  explicit Mapping(MappedModel model) : model_(std::move(model)) {}

  // Each key that is given replaces the same one here. Both throw InputError.
  void lay_over(const nlohmann::json& keys, const std::string& origin);
  void lay_over_file_in(const std::filesystem::path& folder);  // if it has one

  const MappedModel& model() const { return model_; }
  bool is_empty() const;
  Mapping without_names() const;  // for tensors that have been named and split already

  bool ignores(std::string_view name) const;
  // Takes the engine's names and firstdiff's. Throws InputError, naming only the cause.
  Joint tensors(const std::string& name) const;
  bool takes_last_row(const StageInfo& stage) const;

  OwnLayout layout;
  bool exact_replicas = true;

 private:
  struct JoinedStages {
    std::vector<Stage> parts;
    int groups = 1;
  };

  void read_names(const nlohmann::json& keys, const std::string& origin);
  void read_joined(const nlohmann::json& keys, const std::string& origin);
  void read_last_row(const nlohmann::json& value, const std::string& origin);
  void add_name(const std::string& name, const std::string& target, const std::string& origin);
  TensorId tensor(const std::string& name) const;
  [[noreturn]] void refuse_unknown(const std::string& name) const;

  MappedModel model_;
  std::map<std::string, TensorId> exact_;
  std::map<std::string, Stage> patterns_;       // each has the placeholder once
  std::map<std::string, JoinedStages> joined_;  // likewise
  std::vector<std::string> ignored_;
  bool all_last_rows_ = false;
  std::vector<Stage> last_rows_;
};

// One part of a mapping, which must be of the same type as `empty`. Throws InputError.
nlohmann::json mapping_part(const nlohmann::json& keys, const char* key, const nlohmann::json& empty,
                            const std::string& origin);
// Replaces those keys of the layout that are given. Throws InputError.
void read_layout(const nlohmann::json& keys, const MappedModel& model, const std::string& origin,
                 OwnLayout& layout);

}  // namespace firstdiff
