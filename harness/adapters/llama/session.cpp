#include "harness/adapters/llama/session.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "harness/adapters/llama/types.h"

namespace firstdiff::llama {
namespace {

// llama.cpp gives the reason for a failure only in its log, which is otherwise hundreds of lines of chatter.
class ErrorLog {
 public:
  static void write(ggml_log_level level, const char* text, void*) {
    const std::lock_guard lock(mutex_);
    if (level == GGML_LOG_LEVEL_ERROR) errors_ += text;
  }
  // `what`, then the errors since the last call, on one line.
  static std::string explain(const std::string& what) {
    const std::lock_guard lock(mutex_);
    std::string errors = std::exchange(errors_, {});
    errors.erase(errors.find_last_not_of(" \n") + 1);
    for (size_t at = 0; (at = errors.find('\n', at)) != std::string::npos;) errors.replace(at, 1, "; ");
    return errors.empty() ? what : what + ": " + errors;
  }

 private:
  static inline std::mutex mutex_;
  static inline std::string errors_;
};

// A GPU's back end fuses neighbouring nodes into one kernel, with other roundings, unless a tap parts them.
// So a run without taps would differ from one with them, and `taps-off` would take that for a race.
void keep_nodes_apart() {
  for (const char* name : {"GGML_CUDA_DISABLE_FUSION", "GGML_METAL_FUSION_DISABLE", "GGML_VK_DISABLE_FUSION",
                           "GGML_OPENCL_DISABLE_FUSION"})
    setenv(name, "1", 0);
}

void start_library() {
  llama_log_set(ErrorLog::write, nullptr);
  // A build whose back ends are modules looks for them beside the program, which here is ours.
  if (ggml_backend_reg_count() == 0) ggml_backend_load_all_from_path(FIRSTDIFF_LLAMA_LIBRARY_DIR);
  llama_backend_init();
}

// Older releases do not tell an integrated GPU from another.
template <class Type = enum ggml_backend_dev_type>
ggml_backend_dev_t first_gpu() {
  ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU);
  if constexpr (requires { Type::GGML_BACKEND_DEVICE_TYPE_IGPU; }) {
    if (!device) device = ggml_backend_dev_by_type(Type::GGML_BACKEND_DEVICE_TYPE_IGPU);
  }
  return device;
}

ggml_backend_dev_t choose_device(bool gpu) {
  ggml_backend_dev_t device = gpu ? first_gpu() : ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (device) return device;
  throw Unavailable(ErrorLog::explain(gpu ? "gpu-layers is set, but this llama.cpp finds no GPU"
                                          : "this llama.cpp has no CPU back end"));
}

std::string why_not_loaded() {
  const std::string message = ErrorLog::explain("llama.cpp cannot load it");
  constexpr std::string_view kUnknown = "unknown model architecture: ";
  const size_t at = message.find(kUnknown);
  if (at == std::string::npos)
    return message + ". Convert the model with this llama.cpp's own converter, or use a newer llama.cpp";
  const size_t name = at + kUnknown.size();
  return fmt::format("this llama.cpp, with ggml {}, does not have the architecture {}. Use a newer one",
                     ggml_version(), message.substr(name, message.find(';', name) - name));
}

// Snapshots of a recurrent state are experimental, so the user's llama.cpp may not have them.
void ask_for_snapshots(auto& params, [[maybe_unused]] int count) {
  if constexpr (requires { params.n_rs_seq; }) params.n_rs_seq = count;
}

int snapshots_granted([[maybe_unused]] auto* context) {
  if constexpr (requires { llama_n_rs_seq(context); }) return static_cast<int>(llama_n_rs_seq(context));
  return 0;
}

// Older releases have a flag. Newer ones have an enumeration, with 0 for off and 1 for on.
auto& flash_attention_in(auto& params) {
  if constexpr (requires { params.flash_attn_type; }) {
    return params.flash_attn_type;
  } else {
    return params.flash_attn;
  }
}

llama_context_params context_params(int sequences, int context, const Settings& settings) {
  llama_context_params params = llama_context_default_params();
  params.n_seq_max = sequences;
  // Newer releases abort unless a run of the graph can hold more than a token and its snapshots.
  const int least = settings.rollback_snapshots > 0 ? settings.rollback_snapshots + 2 : 1;
  params.n_ubatch = std::max({settings.micro_batch, sequences, least});
  params.n_ctx = std::max(context, least) * sequences;
  params.n_batch = params.n_ctx;
  params.n_threads = params.n_threads_batch = settings.threads;
  auto& flash_attention = flash_attention_in(params);
  flash_attention = static_cast<std::decay_t<decltype(flash_attention)>>(settings.flash_attention);
  params.type_k = to_ggml(settings.key_cache).value();
  params.type_v = to_ggml(settings.value_cache).value();
  params.kv_unified = settings.unified_cache;
  params.swa_full = settings.full_windows;
  ask_for_snapshots(params, settings.rollback_snapshots);
  return params;
}

}  // namespace

LoadedModel::LoadedModel(const std::string& file, const Settings& settings) {
  const bool gpu = settings.gpu_layers > 0;
  if (gpu && settings.read_graph) keep_nodes_apart();
  start_library();
  ggml_backend_dev_t chosen = choose_device(gpu);
  device = ggml_backend_dev_description(chosen);
  device.erase(device.find_last_not_of(' ') + 1);

  // Left to itself, llama.cpp would send large products to any GPU, even with no layers there.
  std::array<ggml_backend_dev_t, 2> devices{gpu ? chosen : nullptr, nullptr};
  llama_model_params loading = llama_model_default_params();
  loading.devices = devices.data();
  loading.n_gpu_layers = settings.gpu_layers;
  weights.reset(llama_model_load_from_file(file.c_str(), loading));
  if (!weights) throw InputError(file, why_not_loaded());
  if (const int layers = llama_model_n_layer(weights.get()); gpu && settings.gpu_layers <= layers)
    device += fmt::format(" with gpu-layers={}, and the CPU for the rest", settings.gpu_layers);
  device += fmt::format(", {} thread{}, ggml {}", settings.threads, settings.threads == 1 ? "" : "s",
                        ggml_version());
  // Mesa's driver runs Vulkan's shaders on the CPU.
  if (gpu) kernels = device.starts_with("llvmpipe") ? FD_EMULATED : FD_ON_GPU;
}

Settings settings_in(const llama_context_params& params) {
  const auto cache = [](ggml_type type) {
    if (const std::optional<DType> known = from_ggml(type)) return *known;
    throw InputError(fmt::format("firstdiff does not know the cache type {}", static_cast<int>(type)));
  };
  return {.flash_attention = static_cast<int>(flash_attention_in(params)) != 0,
          .unified_cache = params.kv_unified,
          .full_windows = params.swa_full,
          .key_cache = cache(params.type_k),
          .value_cache = cache(params.type_v),
          .gpu_layers = first_gpu() ? 1 : 0,  // it may get large batches even if it has no layers
          .threads = params.n_threads_batch,
          .micro_batch = static_cast<int>(params.n_ubatch)};
}

std::vector<std::byte> save_sequence(llama_context& context, int seq) {
  std::vector<std::byte> saved(llama_state_seq_get_size(&context, seq));
  auto* data = reinterpret_cast<uint8_t*>(saved.data());
  if (saved.empty() || llama_state_seq_get_data(&context, data, saved.size(), seq) != saved.size())
    throw std::runtime_error(ErrorLog::explain(fmt::format("llama.cpp cannot save sequence {}", seq)));
  return saved;
}

Session::Session(llama_model& model, int sequences, int context, const Settings& settings, Taps* taps) {
  llama_context_params params = context_params(sequences, context, settings);
  params.cb_eval = taps ? Taps::callback : nullptr;
  params.cb_eval_user_data = taps;
  context_.reset(llama_init_from_model(&model, params));
  if (!context_) throw InputError(ErrorLog::explain("llama.cpp refuses these settings"));
}

int Session::rollback_snapshots() const { return snapshots_granted(context_.get()); }

std::vector<Evaluated> Session::evaluate(const std::vector<Piece>& pieces) {
  Tokens tokens;
  std::vector<llama_seq_id> seqs;
  for (const Piece& piece : pieces) {
    tokens.insert(tokens.end(), piece.tokens.begin(), piece.tokens.end());
    seqs.resize(tokens.size(), piece.seq);
  }
  std::vector<llama_seq_id*> owners(tokens.size());
  for (size_t i = 0; i < tokens.size(); ++i) owners[i] = &seqs[i];
  std::vector<int32_t> owner_counts(tokens.size(), 1);
  // The last layer computes only the rows whose logits are wanted.
  std::vector<int8_t> wanted(tokens.size(), 1);

  // With no positions given, llama.cpp takes them from its memory, which is then under test too.
  const llama_batch batch{.n_tokens = static_cast<int32_t>(tokens.size()),
                          .token = tokens.data(),
                          .n_seq_id = owner_counts.data(),
                          .seq_id = owners.data(),
                          .logits = wanted.data()};
  // It is the one call that every release has. Newer ones deprecate it, and pass it on to llama_process.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  const int status = llama_decode(context_.get(), batch);
#pragma GCC diagnostic pop
  constexpr int kNoMemory = -2;
  if (status == kNoMemory)
    throw Unavailable(ErrorLog::explain("llama_decode cannot get the memory for this batch"));
  if (status != 0)
    throw std::runtime_error(ErrorLog::explain(fmt::format("llama_decode returned {}", status)));

  const auto vocab =
      static_cast<size_t>(llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context_.get()))));
  std::vector<Evaluated> evaluated;
  for (int i = 0; i < batch.n_tokens; ++i) {
    const float* logits = llama_get_logits_ith(context_.get(), i);
    if (!logits) throw std::runtime_error(ErrorLog::explain("llama.cpp returned no logits"));
    evaluated.push_back({tokens[i], {logits, vocab}});
  }
  return evaluated;
}

void Session::truncate(int seq, int length) {
  if (!try_truncate(seq, length)) {
    throw std::runtime_error(
        ErrorLog::explain(fmt::format("llama.cpp cannot cut sequence {} to {} tokens", seq, length)));
  }
}

void Session::fork(int seq, int source) {
  truncate(seq, 0);  // a copy adds to what is there
  llama_memory_seq_cp(memory(), source, seq, -1, -1);
}

void Session::restore(int seq, std::span<const std::byte> saved) {
  truncate(seq, 0);  // an empty snapshot would leave the sequence as it is
  const auto* data = reinterpret_cast<const uint8_t*>(saved.data());
  if (llama_state_seq_set_data(context_.get(), data, saved.size(), seq) != saved.size())
    throw std::runtime_error(ErrorLog::explain(fmt::format("llama.cpp cannot restore sequence {}", seq)));
}

}  // namespace firstdiff::llama
