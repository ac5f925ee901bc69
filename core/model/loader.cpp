#include "core/model/loader.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>

#include "core/formats/limits.h"
#include "core/text.h"

namespace firstdiff::loader {
namespace {

constexpr Name kHead{"lm_head", "output"};
constexpr Name kLayers{"layers.|blocks.", "blk."};  // transformers saves Kimi K2.5's as blocks
constexpr std::string_view kRecurrentLayers = "attention.recurrent_layers";

// Where a class with vision held a whole text model, with its head, as one of its parts.
constexpr std::string_view kWrappedBody = "language_model.model.", kWrappedTop = "language_model.";

// In a folder, with or without "model." before them.
constexpr std::string_view kOtherParts[] = {"vision_tower.", "vision_model.",   "multi_modal_projector.",
                                            "mm_projector.", "audio_tower.",    "embed_vision.",
                                            "embed_audio.",  "vision_embedder."};

bool is_wrapped(const Family& family, const Settings& root) {
  const std::string type = root.text("model_type", family.name);
  return type != family.name && type != family.text_type;
}

bool is_nested(const Family& family, const Settings& root) {
  return (!family.text_type.empty() || is_wrapped(family, root)) && root.has("text_config");
}

Settings text_settings(const Family& family, const Settings& root, Format format) {
  if (format == Format::gguf) return root.with_prefix(root.text("general.architecture") + ".");
  if (!is_nested(family, root)) return root;
  Settings config = root.object("text_config").with_defaults(family.defaults);
  if (!is_wrapped(family, root) && config.text("model_type", family.text_type) != family.text_type)
    config.refuse("model_type", fmt::format("a text model other than {}", family.text_type));
  return config;
}

// Without layer_types, transformers' cache drops the tokens that have left such a window, in any family.
void refuse_window(const Settings& config) {
  constexpr std::string_view kWindow = "sliding_window";
  if (config.is_read(kWindow) || !config.states(kWindow)) return;
  if (config.integer(kWindow, 1, INT_MAX) < config.integer("max_position_embeddings", 1, INT_MAX, INT_MAX))
    config.refuse(kWindow, "sliding-window attention");
}

int block_count(const Settings& keys) { return keys.integer("block_count", 1, limits::kLayers); }

bool is_copy(const TensorView& a, const TensorView& b) {
  return !a.codec && !b.codec && a.dtype == b.dtype && a.shape == b.shape &&
         std::memcmp(a.bytes.data(), b.bytes.data(), a.bytes.size()) == 0;
}

Norm residual_norm(const Scope& scope, Stage stage, const Name& name) {
  return scope.norm({stage, std::string(name_of(stage))}, name, {scope.hidden()},
                    scope.loader().norm_style());
}

}  // namespace

Scope Scope::in(std::string_view name, const Name& stored) const {
  return {loader_, layer_, fmt::format("{}{}.", prefix_, name), full(stored)};
}

int64_t Scope::hidden() const { return loader_.hidden; }

bool Scope::is_gguf() const { return loader_.is_gguf(); }

std::string Scope::full(const Name& name) const {
  const std::string_view all = loader_.key(name);
  for (size_t first = 0, end = 0; end != std::string_view::npos; first = end + 1) {
    end = all.find('|', first);
    std::string each = stored_prefix_ + std::string(all.substr(first, end - first));
    if (loader_.weights.has(each) || loader_.weights.has_prefix(each.ends_with('.') ? each : each + "."))
      return each;
  }
  return stored_prefix_ + std::string(all.substr(0, all.find('|')));
}

bool Scope::has(const Name& name, std::string_view suffix) const {
  return knows(name) && loader_.weights.has(full(name).append(suffix));
}

Linear Scope::linear(const Use& use, const Name& name, int64_t outputs, int64_t inputs, Presence bias) const {
  return rows(use, take_linear(name, outputs, inputs, bias), 0, outputs);
}

Parameters Scope::bias(const Use& use, const Name& name, int64_t size, Presence presence) const {
  if (presence == Presence::absent || (presence == Presence::as_stored && !has(name, ".bias"))) return {};
  const NamedTensor tensor = take(name, {size}, ".bias");
  return small({use.stage, use.name + ".bias", WeightKind::bias, use.rows}, tensor.name,
               tensor.view.values());
}

Parameters Scope::parameters(const Use& use, const Name& name, const Shape& shape) const {
  const NamedTensor tensor = take(name, shape);
  return small(use, tensor.name, tensor.view.values());
}

// The group is no setting: it follows from the heads.
Norm Scope::norm(const Use& use, const Name& name, const Shape& shape, const NormStyle& style) const {
  // In GGUF, one norm of Falcon-H1 lacks the suffix.
  const NamedTensor tensor = take(name, shape, is_gguf() && has(name) ? "" : ".weight");
  Norm result{
      .weight = tensor.view.values(), .offset = style.offset, .eps = style.eps, .centred = style.centred};
  Weight& weight = record(use, ".weight", tensor.name, {element_count(shape)});
  weight.kind = WeightKind::factor;
  weight.offset = style.offset;
  weight.small = result.weight;
  for (double& value : weight.small) value += style.offset;
  if (style.biased) result.bias = bias(use, name, element_count(shape), Presence::present);
  setting(use.name + ".eps", style.eps);
  return result;
}

Norm Scope::weightless_norm(std::string_view name, int group) const {
  setting(fmt::format("{}.eps", name), loader_.norm_style().eps);
  return {.eps = loader_.norm_style().eps, .group = group};
}

Convolution Scope::convolution(const Name& name, int64_t channels, int taps, Presence bias,
                               const Order& order) const {
  const Use use{Stage::conv, "conv", WeightKind::taps, order};
  const NamedTensor tensor = take(name, {channels, 1, taps}, ".weight");
  Convolution result{taps, tensor.view.values()};
  record(use, ".weight", tensor.name, {channels, taps}).small = result.kernel;
  result.bias = this->bias(use, name, channels, bias);
  return result;
}

NamedTensor Scope::take(const Name& name, const Shape& shape, std::string_view suffix) const {
  const std::string stored_name = full(name).append(suffix);
  return loader_.record_.tensors.emplace_back(
      NamedTensor{stored_name, loader_.weights.take(stored_name, shape)});
}

StoredLinear Scope::take_linear(const Name& name, int64_t outputs, int64_t inputs, Presence bias) const {
  StoredLinear all{take(name, {outputs, inputs}, ".weight")};
  if (bias == Presence::present || (bias == Presence::as_stored && has(name, ".bias")))
    all.bias = take(name, {outputs}, ".bias");
  return all;
}

Linear Scope::rows(const Use& use, const StoredLinear& all, int64_t first, int64_t count) const {
  Linear part = matrix(use, {all.weight.name, all.weight.view.slice_rows(first, count)});
  loader_.record_.weights.back().first_row = first;
  if (all.bias) {
    const Parameters values = all.bias->view.values();
    part.bias = small({use.stage, use.name + ".bias", WeightKind::bias, use.rows}, all.bias->name,
                      Parameters(values.begin() + first, values.begin() + first + count));
    if (!part.scale.empty()) loader_.record_.weights.back().scale = use.scale;
    for (double& value : part.bias) value /= use.input_scale;  // which is a part of Linear::scale
  }
  return part;
}

Linear Scope::matrix(const Use& use, const NamedTensor& tensor) const {
  return matrix(use, tensor.name, {tensor.view});
}

Linear Scope::matrix(const Use& use, const std::string& stored_name, Linear rearranged) const {
  Weight& weight = record(use, ".weight", stored_name, rearranged.weight.shape);
  weight.stored = rearranged.weight.dtype;
  weight.matrix = rearranged.weight;
  Parameters scale = use.scale.empty() ? Parameters{1} : use.scale;
  for (double& factor : scale) factor *= use.input_scale;
  if (std::ranges::count(scale, 1) == std::ssize(scale)) return rearranged;
  weight.scale = scale;
  scale.resize(rearranged.outputs(), scale[0]);
  rearranged.scale = std::move(scale);
  return rearranged;
}

Parameters Scope::small(const Use& use, const std::string& stored_name, Parameters values) const {
  if (!values.empty()) record(use, "", stored_name, {std::ssize(values)}).small = values;
  return values;
}

void Scope::setting(std::string_view name, double value) const {
  loader_.record_.settings.push_back({layer_, prefix_ + std::string(name), value});
}

void Scope::optional_setting(std::string_view name, double value, double neutral) const {
  if (value != neutral)
    loader_.record_.settings.push_back({layer_, prefix_ + std::string(name), value, true});
}

void Scope::heads(const HeadMap& map) const {
  setting("heads", map.heads);
  setting("shared_heads", map.sources);
}

void Scope::growth(const ScoreGrowth& growth) const {
  if (growth.rate == 0) return;
  setting("growth.rate", growth.rate);
  setting("growth.period", growth.period);
  setting("growth.offset", growth.offset);
}

Weight& Scope::record(const Use& use, std::string_view suffix, const std::string& stored_name,
                      Shape shape) const {
  return loader_.record_.weights.emplace_back(Weight{.layer = layer_,
                                                     .stage = use.stage,
                                                     .name = (prefix_ + use.name).append(suffix),
                                                     .kind = use.kind,
                                                     .shape = std::move(shape),
                                                     .stored_name = stored_name,
                                                     .row_order = use.rows,
                                                     .column_order = use.columns});
}

NamedTensor entry(const NamedTensor& stack, int index) {
  TensorView view = stack.view.slice_rows(index, 1);
  view.shape.erase(view.shape.begin());
  return {stack.name, std::move(view)};
}

void LayerBuilder::begin_mixer(const Name& norm) { begin(Sublayer::mixer, Stage::mixer_norm, norm); }

void LayerBuilder::begin_mlp(const Name& norm) { begin(Sublayer::mlp, Stage::mlp_norm, norm); }

void LayerBuilder::begin_parallel_mlp() {
  begin_mlp({});
  built_.sublayers.back().shares_input = true;
  setting("parallel", 1);
}

void LayerBuilder::begin_ple() { begin(Sublayer::ple, Stage::ple_gate, {}); }

void LayerBuilder::begin(Sublayer::Kind kind, Stage stage, const Name& norm) {
  Sublayer& sublayer = built_.sublayers.emplace_back();
  sublayer.kind = kind;
  if (knows(norm)) sublayer.before = residual_norm(*this, stage, norm);
}

// The scale of a layer's first branch is on record for all of them, unless they differ.
Branch& LayerBuilder::add(Operation operation, double scale) {
  const size_t last = built_.sublayers.size() - 1;
  std::vector<Branch>& branches = built_.sublayers.at(last).branches;
  if (last == 0 && branches.empty()) {
    setting("residual_scale", scale);
  } else {
    optional_setting(fmt::format("residual_scale.{}.{}", last, branches.size()), scale,
                     built_.sublayers[0].branches.at(0).scale);
  }
  return branches.emplace_back(Branch{std::move(operation), scale});
}

void LayerBuilder::norm_after(const Name& norm) {
  constexpr std::array kStages{Stage::mixer_post_norm, Stage::mlp_post_norm, Stage::ple_post_norm};
  Sublayer& sublayer = built_.sublayers.at(built_.sublayers.size() - 1);
  if (knows(norm)) sublayer.after = residual_norm(*this, kStages.at(sublayer.kind), norm);
}

Loader::Loader(const Family& family, const Settings& settings, Weights weights)
    : family(family),
      root(settings.with_defaults(family.defaults)),
      config(text_settings(family, root, weights.format())),
      weights(std::move(weights)),
      hidden(config.size(key({"hidden_size", "embedding_length"}))) {}

void Loader::require(std::initializer_list<Fixed> settings) const {
  for (const Fixed& fixed : settings) {
    if (!is_gguf()) root.require(fixed);
    config.require(fixed);
  }
}

Presence Loader::bias(std::string_view key) const {
  if (is_gguf()) return Presence::as_stored;
  return config.is_on(key) ? Presence::present : Presence::absent;
}

// The last blocks of a GGUF file may be a draft head, which predicts further tokens and is not run.
int Loader::layer_count() const {
  if (!is_gguf()) return config.integer("num_hidden_layers", 1, limits::kLayers);
  const int blocks = block_count(config);
  return blocks - config.integer("nextn_predict_layers", 0, blocks - 1, 0);
}

std::vector<int> Loader::per_layer(std::string_view key) const {
  std::vector<int> counts = config.per_layer(key, is_gguf() ? block_count(config) : layer_count());
  counts.resize(layer_count());
  return counts;
}

std::vector<bool> Loader::flags_per_layer(std::string_view key) const {
  std::vector<bool> flags = config.flags_per_layer(key, is_gguf() ? block_count(config) : layer_count());
  flags.resize(layer_count());
  return flags;
}

std::vector<std::string> Loader::layer_types(std::initializer_list<std::string_view> others,
                                             std::string_view key) {
  knows_layer_types_ = true;
  if (is_gguf() || !config.has(key)) return {};
  std::vector<std::string> types = config.texts(key);
  for (std::string& type : types) {
    if (type == "attention") type = "full_attention";  // the older spelling
    if (type != "full_attention" && std::ranges::count(others, type) == 0)
      config.unsupported(key, fmt::format("has {}, which is not supported in {}", quote(type), family.name));
  }
  if (std::ssize(types) != layer_count())
    config.fail(key, fmt::format("has {} entries, but num_hidden_layers is {}", types.size(), layer_count()));
  return types;
}

std::string Loader::body_prefix(const Frame& frame) const {
  if (is_gguf()) return "";
  std::vector<std::string> prefixes = frame.prefixes;
  if (!family.text_type.empty() || is_wrapped(family, root)) {
    prefixes.insert(prefixes.begin() + (is_nested(family, root) ? 0 : 1), "model.language_model.");
    prefixes.insert(prefixes.end() - 1, {std::string(kWrappedBody), "language_model."});
  }
  const auto found = std::ranges::find_if(prefixes, [&](const std::string& prefix) {
    return weights.has_prefix(prefix + "layers.") || weights.has_prefix(prefix + "blocks.");
  });
  return found == prefixes.end() ? prefixes.front() : *found;
}

// A tied model may store its one matrix under either name. GGUF may leave the vocabulary's size to its shape.
NamedTensor Loader::take_embedding(const Frame& frame, const Scope& body, const Scope& top, bool tied) {
  const bool as_head = tied && !body.has(frame.embedding, ".weight") && top.has(kHead, ".weight");
  const Scope& scope = as_head ? top : body;
  const Name& name = as_head ? kHead : frame.embedding;
  if (!is_gguf() || config.has("vocab_size"))
    return scope.take(name, {config.size("vocab_size"), hidden}, ".weight");
  const Shape& stored = weights.stored(scope.full(name) + ".weight").shape;
  return scope.take(name, {stored.empty() ? 1 : std::max<int64_t>(stored[0], 1), hidden}, ".weight");
}

// A stored head is the head even if config.json ties it, as in transformers and llama.cpp. Merging a LoRA
// leaves such files.
Linear Loader::bind_head(const Use& use, const Scope& top, const NamedTensor& embedding, bool tied) {
  if ((tied || is_gguf()) && !top.has(kHead, ".weight")) return top.matrix(use, embedding);
  const std::string name = top.full(kHead) + ".weight";
  if (tied && is_copy(weights.stored(name), embedding.view)) {
    weights.skip(name);
    return top.matrix(use, {name, embedding.view});
  }
  legacy.head_despite_tie = tied;
  return top.linear(use, kHead, embedding.view.rows(), hidden);
}

// An outer config may repeat what the inner one says.
void Loader::refuse_unread_settings() const {
  if (is_gguf()) return refuse_in_gguf(root, config);
  for (const std::string& key : root.unread_keys()) {
    if (config.is_read(key)) root.ignore({key});
  }
  refuse_in_config(root);
  refuse_in_config(config);
}

// A draft head comes after the last layer, and is numbered as further ones.
std::vector<std::string> Loader::skipped_prefixes(const Frame& frame, const std::string& layers_prefix,
                                                  int layers) const {
  std::vector<std::string> skipped = frame.skipped;
  if (is_gguf()) skipped.insert(skipped.end(), {"v.", "mm.", "mtp."});
  const int drafts = is_gguf()
                         ? block_count(config) - layers
                         : config.integer(config.stated_of({"num_mtp_layers", "num_nextn_predict_layers"}), 0,
                                          limits::kLayers, 0);
  for (int i = layers; i < layers + drafts; ++i) skipped.push_back(fmt::format("{}{}.", layers_prefix, i));
  if (is_gguf() || (family.text_type.empty() && !is_wrapped(family, root))) return skipped;
  for (const std::string_view part : kOtherParts)
    skipped.insert(skipped.end(), {std::string(part), fmt::format("model.{}", part)});
  return skipped;
}

void Loader::bind(const Frame& frame, const std::function<void(LayerBuilder&)>& build_layer) {
  const int layers = frame.layers ? *frame.layers : layer_count();
  if (!knows_layer_types_ && !frame.layers && layer_types({}).empty() && !is_gguf()) refuse_window(config);
  const std::optional<double> usual_eps = is_gguf() ? std::nullopt : std::optional(1e-6);
  norm_style_ = {config.positive(key(frame.eps_key), usual_eps), frame.norm_offset, frame.centred_norms,
                 frame.biased_norms};
  // transformers' class with vision reads the outer flag, and the one for text the inner.
  const Settings outer =
      is_wrapped(family, root) ? root.with_defaults(R"({"tie_word_embeddings": true})") : root;
  const bool tied = !is_gguf() && frame.tied.value_or(outer.flag("tie_word_embeddings", false) ||
                                                      config.flag("tie_word_embeddings", false));
  const std::vector<bool> recurrent =
      is_gguf() && config.has(kRecurrentLayers) ? flags_per_layer(kRecurrentLayers) : std::vector<bool>();
  config.ignore({"vocab_size"});  // it is read below
  refuse_unread_settings();

  const std::string prefix = body_prefix(frame);
  const Scope body(*this, kNoLayer, "", prefix);
  const Scope top(*this, kNoLayer, "", std::string(prefix == kWrappedBody ? kWrappedTop : ""));
  Model& model = record_.model;
  model.family = family.name;
  model.hidden = hidden;
  const NamedTensor embedding = take_embedding(frame, body, top, tied);
  const auto folded = [&](Use use, double scale) {
    if (frame.folds_scales) use.scale = {scale};
    return use;
  };
  model.embedding = body.matrix(folded({Stage::embed, "embedding"}, frame.embedding_scale), embedding).weight;
  model.vocab = static_cast<int>(model.embedding.rows());
  model.embedding_scale = frame.embedding_scale;
  body.setting("embedding_scale", frame.folds_scales ? 1 : model.embedding_scale);
  if (body.knows(frame.embedding_norm))
    model.embedding_norm =
        body.norm({Stage::embed, "embedding_norm"}, frame.embedding_norm, {hidden}, norm_style_);
  if (frame.before_layers) frame.before_layers(body, model);

  for (int i = 0; i < layers; ++i) {
    const auto first = std::ssize(record_.weights);
    const std::string stored = fmt::format("{}{}.", body.full(kLayers), i);
    LayerBuilder layer(*this, i, fmt::format("layers.{}.", i), stored);
    build_layer(layer);
    weights.read_cache_scales(stored, i, model.cache_scales);
    model.layers.push_back(std::move(layer).finish());
    std::ranges::stable_sort(std::span(record_.weights).subspan(first), {}, &Weight::stage);
    if (!recurrent.empty() && recurrent[i] == (model.layers[i].find<Attention>() != nullptr))
      config.refuse(kRecurrentLayers, fmt::format("the other settings give layer {} another mixer", i));
  }

  model.final_norm = residual_norm(body, Stage::final_norm, frame.final_norm);
  model.head = bind_head(folded({Stage::logits, "head"}, frame.logit_scale), top, embedding, tied);
  model.head.scale.clear();
  model.head.bias = top.bias({Stage::logits, "head"}, kHead, model.vocab, frame.head_bias);
  model.logit_scale = frame.logit_scale;
  model.logit_softcap = frame.logit_softcap;
  top.setting("logit_scale", frame.folds_scales ? 1 : model.logit_scale);
  top.optional_setting("logit_softcap", model.logit_softcap, 0);
  weights.refuse_unused(skipped_prefixes(frame, body.full(kLayers), layers));
  model.storage = weights.storage();
  record_.format = weights.format();
}

}  // namespace firstdiff::loader
