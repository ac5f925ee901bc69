#include "harness/adapters/llama/kernels.h"

#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <cmath>
#include <new>

#include "core/error.h"
#include "core/platform/process.h"

namespace firstdiff::llama {
namespace {

// A graph of one operation on inputs that are zero but for a few elements.
class Experiment {
 public:
  Experiment()
      : backend_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)),
        context_(ggml_init({8 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true})) {
    if (!backend_ || !context_) throw std::bad_alloc();
    const auto set_threads = reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(ggml_backend_get_device(backend_.get())), "ggml_backend_set_n_threads"));
    if (set_threads) set_threads(backend_.get(), 1);
  }

  ggml_context* context() const { return context_.get(); }

  // Gives every tensor so far its memory, filled with zeros.
  void allocate() {
    buffer_.reset(ggml_backend_alloc_ctx_tensors(context(), backend_.get()));
    if (!buffer_) throw std::bad_alloc();
    ggml_backend_buffer_clear(buffer_.get(), 0);
  }
  template <class T>
  void start_row(ggml_tensor* input, size_t row, T value) {
    ggml_backend_tensor_set(input, &value, row * input->nb[1], sizeof value);
  }
  float first_of(ggml_tensor* output) {
    ggml_cgraph* graph = ggml_new_graph(context());
    ggml_build_forward_expand(graph, output);
    if (ggml_backend_graph_compute(backend_.get(), graph) != GGML_STATUS_SUCCESS) throw std::bad_alloc();
    float first = 0;
    ggml_backend_tensor_get(output, &first, 0, sizeof first);
    return first;
  }

 private:
  ggml_backend_ptr backend_;
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr buffer_;
};

constexpr int64_t kHeadSize = 64;

// The back end may be a module that ggml chose for this processor, so the plugin cannot link to it. Any
// function that it hands out leads to its file.
void* cpu_symbol(const char* name) {
  ggml_backend_reg_t cpu =
      ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
  const void* known = ggml_backend_reg_get_proc_address(cpu, "ggml_backend_set_n_threads");
  void* symbol = known ? platform::load_symbol(platform::library_holding(known), name) : nullptr;
  if (!symbol) throw AdapterError(std::string("this llama.cpp's CPU back end has no ") + name);
  return symbol;
}

}  // namespace

ggml_type input_type_for(ggml_type weights) {
  static const auto kTraits =
      reinterpret_cast<decltype(&ggml_get_type_traits_cpu)>(cpu_symbol("ggml_get_type_traits_cpu"));
  return kTraits(weights)->vec_dot_type;
}

// With ‖x‖² = ε, the floor gives a length of 1, and the root gives 0.71.
bool l2_norm_has_floor() {
  Experiment experiment;
  ggml_tensor* x = ggml_new_tensor_1d(experiment.context(), GGML_TYPE_F32, kHeadSize);
  ggml_tensor* normalised = ggml_l2_norm(experiment.context(), x, 1e-6F);
  experiment.allocate();
  experiment.start_row(x, 0, 1e-3F);
  return std::abs(experiment.first_of(normalised) - 1) < 1e-3F;
}

// GELU(5) is 5 to six digits, and f16 has nothing between 5 and 5.004.
bool gelu_is_tabulated() {
  Experiment experiment;
  ggml_tensor* x = ggml_new_tensor_1d(experiment.context(), GGML_TYPE_F32, kHeadSize);
  ggml_tensor* activated = ggml_gelu(experiment.context(), x);
  experiment.allocate();
  experiment.start_row(x, 0, 5.001F);
  return experiment.first_of(activated) == 5;
}

// Equal scores give the mean of the values 2048 and 1, whose sum is 2048 in f16.
bool flash_attention_sums_in_f16() {
  Experiment experiment;
  ggml_tensor* q = ggml_new_tensor_1d(experiment.context(), GGML_TYPE_F32, kHeadSize);
  ggml_tensor* k = ggml_new_tensor_2d(experiment.context(), GGML_TYPE_F16, kHeadSize, 2);
  ggml_tensor* v = ggml_new_tensor_2d(experiment.context(), GGML_TYPE_F16, kHeadSize, 2);
  ggml_tensor* mean = ggml_flash_attn_ext(experiment.context(), q, k, v, nullptr, 1, 0, 0);
  experiment.allocate();
  experiment.start_row(v, 0, ggml_fp32_to_fp16(2048));
  experiment.start_row(v, 1, ggml_fp32_to_fp16(1));
  return experiment.first_of(mean) == 1024;
}

}  // namespace firstdiff::llama
