// Under LD_PRELOAD, this turns llama.cpp into another release or plants a bug in it, as $ALTERATION says.
#include <dlfcn.h>
#include <llama.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace {

bool altered(std::string_view name) {
  const char* chosen = std::getenv("ALTERATION");
  return chosen && name == chosen;
}

// llama.cpp's own function, which is among the plugin's libraries.
#define ORIGINAL(function) \
  reinterpret_cast<decltype(&(function))>(dlsym(dlopen(PLUGIN, RTLD_LAZY | RTLD_NOLOAD), #function))

bool named(const ggml_tensor* tensor, std::string_view name) { return tensor->name == name; }

// "too-large:blk.3.ffn_up.weight" makes that weight's product 2 % too large, whichever kernel computes it.
bool is_too_large(const ggml_tensor* node) {
  return (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) &&
         altered(std::string("too-large:") + node->src[0]->name);
}

ggml_backend_sched_eval_callback plugins_callback = nullptr;

bool enlarge_then_call_back(ggml_tensor* node, bool ask, void* data) {
  if (!is_too_large(node)) return plugins_callback(node, ask, data);
  for (int64_t i = 0; !ask && i < node->ne[0] * node->ne[1] * node->ne[2]; ++i)
    static_cast<float*>(node->data)[i] *= 1.02F;
  plugins_callback(node, ask, data);
  return true;
}

constexpr size_t kNewField = 4;

void transpose(uint8_t* bytes, size_t size) {
  std::vector<float> matrix(size * size);
  std::memcpy(matrix.data(), bytes, matrix.size() * sizeof(float));
  for (size_t i = 0; i < matrix.size(); ++i)
    std::memcpy(bytes + i * sizeof(float), &matrix[i % size * size + i / size], sizeof(float));
}

}  // namespace

extern "C" {

size_t llama_state_seq_get_size(llama_context* ctx, llama_seq_id seq_id) {
  return ORIGINAL(llama_state_seq_get_size)(ctx, seq_id) + (altered("new-field") ? kNewField : 0);
}

// The saved form ends with the last layer's values, or with its last matrix if the model is recurrent.
size_t llama_state_seq_get_data(llama_context* ctx, uint8_t* dst, size_t size, llama_seq_id seq_id) {
  size = ORIGINAL(llama_state_seq_get_data)(ctx, dst, size, seq_id);
  uint8_t* end = dst + size;
  constexpr size_t kHead = 64, kMatrix = kHead * kHead * sizeof(float);
  if (altered("values-reordered")) std::rotate(end - 32, end - 16, end);
  if (altered("matrix-transposed")) transpose(end - kMatrix, kHead);
  if (altered("heads-reordered")) std::rotate(end - 2 * kMatrix, end - kMatrix, end);
  if (altered("end-lost")) std::fill(end - 16, end, 0);
  if (!altered("new-field")) return size;
  constexpr size_t kFirstCell = 4 * sizeof(uint32_t);
  std::rotate(dst + kFirstCell, end, std::fill_n(end, kNewField, 0));
  return size + kNewField;
}

void ggml_backend_sched_set_eval_callback(ggml_backend_sched_t sched,
                                          ggml_backend_sched_eval_callback callback, void* user_data) {
  plugins_callback = callback;
  ORIGINAL(ggml_backend_sched_set_eval_callback)
  (sched, callback ? enlarge_then_call_back : nullptr, user_data);
}

ggml_tensor* ggml_get_rows(ggml_context* ctx, ggml_tensor* a, ggml_tensor* b) {
  // The loader tries the operation on a weight that has no data yet.
  if (altered("embedding-renamed") && a->data && named(a, "token_embd.weight"))
    a = ORIGINAL(ggml_set_name)(ORIGINAL(ggml_view_tensor)(ctx, a), "table");
  return ORIGINAL(ggml_get_rows)(ctx, a, b);
}

ggml_tensor* ggml_mul_mat(ggml_context* ctx, ggml_tensor* a, ggml_tensor* b) {
  // The same result, where the name passes to a node that has the tokens as its fastest axis.
  if (altered("node-transposed") && named(b, "kqv_out-0")) {
    const auto turned = [&](ggml_tensor* x) {
      return ORIGINAL(ggml_cont)(ctx, ORIGINAL(ggml_transpose)(ctx, x));
    };
    b = turned(ORIGINAL(ggml_set_name)(turned(ORIGINAL(ggml_set_name)(b, "heads")), "kqv_out-0"));
  }
  return ORIGINAL(ggml_mul_mat)(ctx, a, b);
}

ggml_tensor* ggml_add(ggml_context* ctx, ggml_tensor* a, ggml_tensor* b) {
  if (altered("residual-dropped") && named(a, "ffn_out-1")) return ORIGINAL(ggml_cont)(ctx, a);
  return ORIGINAL(ggml_add)(ctx, a, b);
}

ggml_tensor* ggml_scale(ggml_context* ctx, ggml_tensor* a, float s) {
  if (altered("exact-decay") && s == -0.606531F) s = static_cast<float>(-std::exp(-0.5));
  return ORIGINAL(ggml_scale)(ctx, a, s);
}

// The graph keeps its operation, and the kernel divides by √(Σx² + ε).
void ggml_compute_forward_l2_norm(const void* params, ggml_tensor* dst) {
  if (!altered("l2-kernel-mended")) return ORIGINAL(ggml_compute_forward_l2_norm)(params, dst);
  if (*static_cast<const int*>(params) != 0) return;  // the thread's number: the first does it all
  const ggml_tensor& src = *dst->src[0];
  float eps = 0;
  std::memcpy(&eps, dst->op_params, sizeof eps);
  const auto row_of = [&](const ggml_tensor& tensor, int64_t row) {
    const int64_t rest = row / src.ne[1];
    const size_t offset =
        row % src.ne[1] * tensor.nb[1] + rest % src.ne[2] * tensor.nb[2] + rest / src.ne[2] * tensor.nb[3];
    return reinterpret_cast<float*>(static_cast<char*>(tensor.data) + offset);
  };
  for (int64_t row = 0; row < src.ne[1] * src.ne[2] * src.ne[3]; ++row) {
    const float* x = row_of(src, row);
    double squares = eps;
    for (int64_t i = 0; i < src.ne[0]; ++i) squares += x[i] * x[i];
    for (int64_t i = 0; i < src.ne[0]; ++i)
      row_of(*dst, row)[i] = static_cast<float>(x[i] / std::sqrt(squares));
  }
}

}  // extern "C"
