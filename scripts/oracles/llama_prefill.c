// Runs one prefill in llama.cpp, and writes raw float32 files into a folder: `logits`, and each layer's
// output and state under llama.cpp's own name for it. It shares no code with firstdiff's llama.cpp engine.
//
//     llama_prefill LIBRARY_FOLDER MODEL OUT_FOLDER TOKEN...
#include <ggml-backend.h>
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kMostStates = 256 };

struct Observer {
  const char* folder;
  const struct ggml_tensor* states[kMostStates];
  int state_count;
};

static void require(bool holds, const char* otherwise, const char* name) {
  if (holds) return;
  fprintf(stderr, "llama_prefill: %s %s\n", otherwise, name);
  exit(1);
}

static void write_file(const char* folder, const char* name, const void* data, size_t size) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "wb");
  require(file && fwrite(data, 1, size, file) == size && fclose(file) == 0, "cannot write", path);
}

static void write_tensor(const char* folder, const struct ggml_tensor* tensor) {
  require(tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor), "cannot read", tensor->name);
  write_file(folder, tensor->name, tensor->data, ggml_nbytes(tensor));
}

static bool starts_with(const char* text, const char* start) {
  return strncmp(text, start, strlen(start)) == 0;
}

// llama.cpp asks before each node whether to show it, and calls again once it is computed.
static bool observe(struct ggml_tensor* node, bool ask, void* data) {
  struct Observer* observer = data;
  if (!ask) {
    write_tensor(observer->folder, node);
    return true;
  }
  // A state is no node of the graph, but the nodes that write it are views of it.
  if (node->view_src && starts_with(node->view_src->name, "cache_")) {
    int i = 0;
    while (i < observer->state_count && observer->states[i] != node->view_src) ++i;
    require(i < kMostStates, "has no room for", node->view_src->name);
    if (i == observer->state_count) observer->states[observer->state_count++] = node->view_src;
  }
  // The names of views have a space in them. Qwen3.5's last layer has another name than the rest.
  return !strchr(node->name, ' ') &&
         (starts_with(node->name, "l_out-") || starts_with(node->name, "h_pre_norm"));
}

static void log_errors(enum ggml_log_level level, const char* text, void* unused) {
  (void)unused;
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char** argv) {
  require(argc > 4, "expected", "LIBRARY_FOLDER MODEL OUT_FOLDER TOKEN...");
  const int count = argc - 4;
  struct Observer observer = {.folder = argv[3]};
  llama_log_set(log_errors, NULL);
  ggml_backend_load_all_from_path(argv[1]);
  llama_backend_init();

  ggml_backend_dev_t no_gpu[] = {NULL};
  struct llama_model_params loading = llama_model_default_params();
  loading.devices = no_gpu;
  struct llama_model* model = llama_model_load_from_file(argv[2], loading);
  require(model, "cannot load", argv[2]);

  struct llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = params.n_ubatch = count;
  params.n_threads = params.n_threads_batch = 1;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.type_k = params.type_v = GGML_TYPE_F32;
  params.cb_eval = observe;
  params.cb_eval_user_data = &observer;
  struct llama_context* context = llama_init_from_model(model, params);
  require(context, "cannot make a context for", argv[2]);

  struct llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; ++i) {
    batch.token[i] = (llama_token)strtol(argv[4 + i], NULL, 10);
    batch.pos[i] = i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = true;
  }
  require(llama_decode(context, batch) == 0, "cannot run", argv[2]);

  const size_t vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
  write_file(observer.folder, "logits", llama_get_logits(context), count * vocab * sizeof(float));
  for (int i = 0; i < observer.state_count; ++i) {
    if (ggml_nelements(observer.states[i]) > 0) write_tensor(observer.folder, observer.states[i]);
  }
  printf("ggml %s\n", ggml_version());
  llama_batch_free(batch);
  llama_free(context);
  llama_model_free(model);
  return 0;
}
