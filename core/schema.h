// All that the harness knows of a model: which tensors it has, and how they hang together.
#pragma once

#include <algorithm>
#include <filesystem>
#include <span>

#include "core/stage.h"
#include "core/tensor.h"

namespace firstdiff {

struct StageInfo {
  TensorId id;
  StageKind kind = StageKind::activation;
  Shape row;                       // the shape of one row
  std::vector<std::string> axes;   // the name of the row axis, then those of `row`
  int rows = 0;                    // for a window or an accumulated state
  std::optional<TensorId> source;  // the tensor that this one merely copies
  std::vector<TensorId> inputs;    // the tensors that it is computed from
  Role role = Role::none;
  std::string label;         // what a message calls a term or a router's scores, such as "MLP output"
  int reach = 0;             // for a sliding cache: a token sees this many positions, its own among them
  bool chunked = false;      // or only those since the last multiple of `reach`
  int chosen = 0;            // for a choice among a row's channels, by inputs[0]: so many are not zero
  bool read_later = false;   // later layers read it, beside the residual stream; Schema works this out
  bool bends = false;        // it is no sum of multiples of its inputs; only set after a choice
  bool in_head = false;      // it follows the last layer; Schema works this out
  bool is_internal = false;  // a reference keeps it for itself, so no trace has it
  std::string path;          // of the PyTorch module that makes it, which is another name for it

  // Whether it is another name for a tensor of its own block.
  bool is_copy() const { return !is_state() && source && source->layer == id.layer; }
  bool is_state() const { return kind != StageKind::activation; }
  // Of a sliding cache: the first position that the token at this one sees.
  int first_seen(int position) const {
    return chunked ? position / reach * reach : std::max(0, position - reach + 1);
  }
  int64_t width() const { return element_count(row); }
  // The run of channels that is one head, or the whole row where there are no heads.
  int64_t head_width() const { return axes[1] == "head" ? width() / row[0] : width(); }
  bool operator==(const StageInfo&) const = default;
};

// A model is a run of blocks: the embedding, each layer, and the head. The schema lists their tensors in
// dataflow order. A model that can be judged has at least embed, each layer's output, final_norm and logits.
class Schema {
 public:
  Schema() = default;
  // `layers` says what each layer is, such as "attention". Throws InputError, naming only the cause, if the
  // tensors are out of order or contradict themselves.
  Schema(std::vector<StageInfo> stages, std::vector<std::string> layers);

  const std::vector<StageInfo>& all() const { return stages_; }
  const std::vector<std::string>& layer_names() const { return layers_; }
  int layers() const { return static_cast<int>(layers_.size()); }
  std::span<const StageInfo> embedding() const { return std::span(stages_).first(layer_starts_.front()); }
  std::span<const StageInfo> layer(int index) const;
  std::span<const StageInfo> head() const { return std::span(stages_).subspan(layer_starts_.back()); }
  int64_t hidden() const { return at({kNoLayer, Stage::embed}).width(); }  // of the residual stream

  const StageInfo* find(TensorId id) const;
  const StageInfo* find(std::string_view name) const;  // by its name, or by its module's path
  const StageInfo& at(TensorId id) const;
  bool has_stage(Stage stage) const;  // in any block
  int order(TensorId id) const { return static_cast<int>(&at(id) - stages_.data()); }
  bool leads_to(TensorId earlier, TensorId later) const;  // whether a chain of `inputs` joins them

  // The two parts of a tensor that adds a term to the residual stream; nothing for any other.
  struct Sum {
    const StageInfo *stream = nullptr, *term = nullptr;
  };
  std::optional<Sum> sum_at(TensorId id) const;

  // For a model whose tensors are known only as an engine sends them. A common name takes its usual place,
  // and any other follows those of its block. It moves the other stages in memory. Throws InputError.
  void insert(StageInfo stage);

  bool operator==(const Schema&) const = default;

 private:
  std::vector<StageInfo> stages_;
  std::vector<std::string> layers_;
  std::vector<size_t> layer_starts_{0};  // one more than there are layers
};

// As a trace stores it. docs/formats.md describes the JSON. Parsing throws InputError, starting with
// `origin`.
std::string to_json_text(const Schema& schema);
Schema parse_schema(std::string_view text, const std::string& origin);

// A formula that an engine changes on purpose. Once declared, it is what the judge replays.
struct Convention {
  std::string name, summary;
  std::string opposite;  // one that changes the same formula in another way, if there is one
};

// Enough of a model to run an engine on it and to record what that sends.
struct ModelFacts {
  std::filesystem::path path;
  std::string family;
  std::string fingerprint;  // empty if not known: see core/fingerprint.h
  int vocab = 0;
  Schema schema;                        // empty for a model that no reference knows
  std::vector<Convention> conventions;  // that its reference can follow
  std::string reference = "builtin";    // as --reference takes it
  CacheScales cache_scales;
  // The lengths that RoPE was scaled from, or past which its frequencies or the scores' factor change;
  // rising.
  std::vector<int> original_contexts = {};
  int max_context = 0;  // the most positions that the checkpoint says it is for; 0 if it does not say

  bool is_known() const { return !schema.all().empty(); }
};

}  // namespace firstdiff
