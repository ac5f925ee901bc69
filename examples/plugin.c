/* The same engine as a plugin, which firstdiff drives through its scenarios. */
#include <firstdiff_engine.h>

#include "llama.h"

enum { BUG_LAYER = 2 };

struct fd_engine {
  Llama llama;
  int taps;
  const fd_sink* sink; /* of the call in progress */
};

static char error[256];

static int32_t fail(fd_status status, const char* why) {
  snprintf(error, sizeof error, "%s", why);
  return status;
}

static void send_tensor(const char* file, int line, void* context, int layer, const char* stage, int rows,
                        int columns, const float* values) {
  const fd_engine* engine = context;
  if (!engine->taps && strcmp(stage, "logits") != 0) return;
  const int64_t shape[] = {rows, columns};
  const fd_tensor tensor = {.size = sizeof tensor,
                            .seq = 0,
                            .layer = layer,
                            .stage = stage,
                            .dtype = FD_F32,
                            .rank = 2,
                            .shape = shape,
                            .data = values};
  fd_tap_at(file, line, engine->sink, &tensor);
}

static void destroy(fd_engine* engine) {
  llama_free(&engine->llama);
  free(engine);
}

/* config->precision is a wish. This engine has one precision, and says which in `info`. */
static int32_t create(const fd_config* config, fd_engine** out) {
  if (config->options && config->options[0]) return fail(FD_BAD_INPUT, "this engine takes no options");
  fd_engine* engine = calloc(1, sizeof *engine);
  if (!engine) return fail(FD_ERROR, "out of memory");
  Llama* llama = &engine->llama;
  const char* why = llama_load(llama, config->model, config->context);
  if (!why && config->fault) {
    llama->bug_layer = config->fault_layer < 0 ? BUG_LAYER : config->fault_layer;
    if (llama->bug_layer >= llama->depth) why = "the model has no such layer";
    if (strcmp(config->fault, "decode-position") != 0) why = "the only fault is decode-position";
  }
  if (why) {
    const int32_t status = fail(FD_BAD_INPUT, why);
    destroy(engine);
    return status;
  }
  llama->tap = send_tensor;
  llama->tap_context = engine;
  engine->taps = config->taps;
  *out = engine;
  return FD_OK;
}

/* Scenarios that need more than `capabilities` are skipped. */
static const fd_info* info(fd_engine* engine) {
  static const fd_info facts = {.size = sizeof facts,
                                .name = "example llama",
                                .device = "CPU",
                                .kernels = FD_ON_CPU,
                                .precision = LLAMA_PRECISION,
                                .capabilities = FD_CAN_RESET | FD_CAN_ROLLBACK,
                                .max_rollback = -1};
  (void)engine;
  return &facts;
}

static int32_t apply(fd_engine* engine, const fd_op* op, const fd_sink* sink) {
  engine->sink = sink;
  switch (op->kind) {
    case FD_OP_EVAL:
      llama_eval(&engine->llama, op->tokens, op->piece_lengths[0]);
      return FD_OK;
    case FD_OP_RESET:
      engine->llama.length = 0;
      return FD_OK;
    case FD_OP_ROLLBACK:
      engine->llama.length -= op->count;
      return FD_OK;
    default:
      return fail(FD_ERROR, "this engine does not have that operation");
  }
}

static int32_t states(fd_engine* engine, int32_t seq, const fd_sink* sink) {
  (void)seq;
  engine->sink = sink;
  llama_tap_states(&engine->llama);
  return FD_OK;
}

static const char* last_error(void) { return error; }

static const char* faults(void) {
  return "[{\"name\": \"decode-position\", \"summary\": \"RoPE is one position ahead in decode\","
         "  \"model\": \"tiny:llama\", \"scenario\": \"basic\","
         "  \"expect\": {\"step\": 2, \"layer\": 2, \"stage\": \"q_rope\", \"cause\": \"rope_position\"}}]";
}

const fd_plugin* firstdiff_plugin(void) {
  static const fd_plugin plugin = {.size = sizeof plugin,
                                   .abi_version = FD_ABI_VERSION,
                                   .create = create,
                                   .apply = apply,
                                   .states = states,
                                   .info = info,
                                   .destroy = destroy,
                                   .last_error = last_error,
                                   .faults = faults};
  return &plugin;
}
