// What the file of a family works with. It reads settings from Loader::config, and then calls Loader::bind,
// which has it describe each layer. Whatever is bound is also recorded, as an Inventory.
//
// Everything here throws InputError for a file that is wrong, and UnsupportedModel for one that asks for
// something that is not implemented.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/model/fingerprint.h"
#include "core/model/inventory.h"
#include "core/model/settings.h"
#include "core/model/weights.h"

namespace firstdiff::loader {

class Loader;

// Each file in families/ has a function that returns one of these, and load.cpp lists those functions.
struct Family {
  std::string_view name;       // model_type
  std::string_view text_type;  // model_type of the text part, where a release also has other parts
  std::vector<std::string_view> architectures;  // general.architecture
  bool gguf_only = false;
  // A JSON object with transformers' values for the keys that config.json may leave out.
  std::string_view defaults = "{}";
  void (*load)(Loader&) = nullptr;
};

// What a tensor or a key is called in a Hugging Face folder and in a GGUF file. A norm, a convolution or a
// linear map adds ".weight" and ".bias" to its name, and any other parameter is named in full. Where
// checkpoints differ, "a|b" stands for whichever is there, and a preset gets the first.
struct Name {
  std::string_view hf, gguf;
};

// GGUF has no keys for biases: the tensors tell.
enum class Presence { absent, present, as_stored };

using Order = std::vector<int>;  // as in Weight

// What a weight is, for the record.
struct Use {
  Stage stage;       // that it helps to compute
  std::string name;  // the same for every family and format, such as "q"
  WeightKind kind = WeightKind::projection;
  Order rows, columns;
  // The map is (W (input_scale · x) + b) ⊙ scale. `scale` has one value or one for each row, or is empty.
  Parameters scale;
  double input_scale = 1;
};

// A linear map that has been taken but not recorded, because it may be several in one.
struct StoredLinear {
  NamedTensor weight;
  std::optional<NamedTensor> bias;
};

struct NormStyle {
  double eps = 0;
  double offset = 0;     // 1 where the file stores w - 1
  bool centred = false;  // a LayerNorm
  bool biased = false;
};

// The weights under one prefix, such as those of a layer. The order in which tensors are taken is part of the
// fingerprint.
class Scope {
 public:
  Scope(Loader& loader, int layer, std::string prefix, std::string stored_prefix)
      : loader_(loader),
        layer_(layer),
        prefix_(std::move(prefix)),
        stored_prefix_(std::move(stored_prefix)) {}

  // A part of this scope. The record puts `name` and a dot before its weights, and the file puts `stored`.
  Scope in(std::string_view name, const Name& stored = {}) const;

  Loader& loader() const { return loader_; }
  int index() const { return layer_; }  // of the layer
  int64_t hidden() const;
  bool is_gguf() const;
  std::string full(const Name& name) const;
  bool knows(const Name& name) const { return !(is_gguf() ? name.gguf : name.hf).empty(); }
  bool has(const Name& name, std::string_view suffix = "") const;

  // These take and record.
  Linear linear(const Use& use, const Name& name, int64_t outputs, int64_t inputs,
                Presence bias = Presence::absent) const;
  Parameters bias(const Use& use, const Name& name, int64_t size,
                  Presence presence) const;  // of a linear map
  Parameters parameters(const Use& use, const Name& name, const Shape& shape) const;
  Norm norm(const Use& use, const Name& name, const Shape& shape, const NormStyle& style) const;
  Norm weightless_norm(std::string_view name, int group) const;  // with the model's ε
  Convolution convolution(const Name& name, int64_t channels, int taps, Presence bias = Presence::absent,
                          const Order& order = {}) const;

  // These take a tensor that must be cut or changed first.
  NamedTensor take(const Name& name, const Shape& shape, std::string_view suffix = "") const;
  StoredLinear take_linear(const Name& name, int64_t outputs, int64_t inputs,
                           Presence bias = Presence::absent) const;

  // These record the result, and hand it back.
  Linear rows(const Use& use, const StoredLinear& all, int64_t first, int64_t count) const;
  Linear matrix(const Use& use, const NamedTensor& tensor) const;
  Linear matrix(const Use& use, const std::string& stored_name, Linear rearranged) const;
  Parameters small(const Use& use, const std::string& stored_name, Parameters values) const;

  // Record every setting that changes the maths and that no weight shows: that puts it in the fingerprint.
  // One that is added to an existing operation must be optional, or older traces would no longer fit their
  // models.
  void setting(std::string_view name, double value) const;
  void optional_setting(std::string_view name, double value, double neutral) const;
  void heads(const HeadMap& map) const;
  void growth(const ScoreGrowth& growth) const;

 private:
  Weight& record(const Use& use, std::string_view suffix, const std::string& stored_name, Shape shape) const;

  Loader& loader_;
  int layer_;
  std::string prefix_, stored_prefix_;
};

// Entry `index` of a stack, without the stack's axis.
NamedTensor entry(const NamedTensor& stack, int index);

// Builds one layer, in the order in which it computes.
class LayerBuilder : public Scope {
 public:
  using Scope::Scope;

  // These start a sublayer with the norm before it. With an empty name it has none.
  void begin_mixer(const Name& norm = {"input_layernorm", "attn_norm"});
  void begin_mlp(const Name& norm = {"post_attention_layernorm", "ffn_norm"});
  void begin_parallel_mlp();  // which takes the mixer's input
  void begin_ple();
  Branch& add(Operation operation, double scale = 1);  // a branch of that sublayer
  void norm_after(const Name& norm);                   // with an empty name, none
  void scale_output(double scale) { built_.scale = scale; }

  Layer finish() && { return std::move(built_); }

 private:
  void begin(Sublayer::Kind kind, Stage stage, const Name& norm);

  Layer built_;
};

// All that lies round the layers. The defaults are Llama's.
struct Frame {
  std::optional<int> layers;  // for a family that reads neither layer_count() nor layer_types()
  Name eps_key{"rms_norm_eps", "attention.layer_norm_rms_epsilon"};
  double norm_offset = 0;
  bool centred_norms = false, biased_norms = false;
  double embedding_scale = 1, logit_scale = 1, logit_softcap = 0;
  bool folds_scales = false;  // llama.cpp's converter puts those two scales into the weights
  Presence head_bias = Presence::absent;
  std::optional<bool> tied;  // if not as tie_word_embeddings says

  Name embedding{"embed_tokens", "token_embd"};
  Name embedding_norm;
  Name final_norm{"norm", "output_norm"};
  // In a folder, every tensor but the head starts with one of these. Which one depends on the class that
  // saved the model. The usual one is first.
  std::vector<std::string> prefixes{"model.", ""};
  std::vector<std::string> skipped;  // in a folder, the prefixes of tensors that play no part in text
  // Binds what else comes before the first layer.
  std::function<void(const Scope& body, Model&)> before_layers;
};

class Loader {
 public:
  Loader(const Family& family, const Settings& settings, Weights weights);

  const Family& family;
  const Settings root;  // all of config.json, or all of the GGUF keys
  const Settings
      config;  // those of the text model: text_config, say, or the keys under the architecture's name
  Weights weights;
  const int hidden;
  LegacySettings legacy;

  bool is_gguf() const { return weights.format() == Format::gguf; }
  std::string_view key(const Name& name) const { return is_gguf() ? name.gguf : name.hf; }
  void require(std::initializer_list<Fixed> settings) const;
  Presence bias(std::string_view key) const;  // by a flag of config.json
  int layer_count() const;
  std::vector<int> per_layer(std::string_view key) const;  // a list of counts, or one count for all
  std::vector<bool> flags_per_layer(std::string_view key) const;
  // What config.json calls each layer; nothing if it does not say. Every type must be "full_attention" or one
  // of `others`. If a family does not call this, it gets no others.
  std::vector<std::string> layer_types(std::initializer_list<std::string_view> others,
                                       std::string_view key = "layer_types");

  // The last call of a family. A GGUF key that has not been read by now is refused, and so is a key of
  // config.json that is known to change the maths, and a tensor that has not been taken by the end.
  void bind(const Frame& frame, const std::function<void(LayerBuilder&)>& build_layer);
  const NormStyle& norm_style() const { return norm_style_; }  // of the residual stream, during bind()

  Inventory finish() && { return std::move(record_); }

 private:
  friend class Scope;

  void refuse_unread_settings() const;
  std::vector<std::string> skipped_prefixes(const Frame& frame, const std::string& layers_prefix,
                                            int layers) const;
  std::string body_prefix(const Frame& frame) const;
  NamedTensor take_embedding(const Frame& frame, const Scope& body, const Scope& top, bool tied);
  Linear bind_head(const Use& use, const Scope& top, const NamedTensor& embedding, bool tied);

  bool knows_layer_types_ = false;
  NormStyle norm_style_;
  Inventory record_;
};

// refusals.cpp: the settings by which a model would differ from what its family's file builds.
// They leave alone the keys that the family has read.
void refuse_in_config(const Settings& config);
void refuse_in_gguf(const Settings& root, const Settings& keys);

}  // namespace firstdiff::loader
