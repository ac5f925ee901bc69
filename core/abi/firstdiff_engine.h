/* The C ABI of a firstdiff engine plugin: a shared object that exports `firstdiff_plugin`.
 *
 * Every struct starts with its own size. Later releases only append fields, so read none past `size`.
 * Pointers passed to a function are valid until it returns. All calls come from one thread. */
#ifndef FIRSTDIFF_ENGINE_H
#define FIRSTDIFF_ENGINE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FD_ABI_VERSION 1

/* FD_ERROR and FD_NO_PROGRESS in a step are a divergence. FD_UNAVAILABLE, FD_ADAPTER_ERROR and any failure of
 * create say nothing about the engine's results, so they end the job with no verdict. */
typedef enum fd_status {
  FD_OK = 0,
  FD_ERROR = 1,        /* the engine failed */
  FD_BAD_INPUT = 2,    /* from create: the engine does not take this model, precision or fault */
  FD_UNAVAILABLE = 3,  /* this machine lacks the engine's device, or has too little memory */
  FD_NO_PROGRESS = 4,  /* from generate: a forward pass handed back no token */
  FD_ADAPTER_ERROR = 5 /* the code between firstdiff and the engine failed, and the engine did not */
} fd_status;

typedef enum fd_dtype { FD_F32 = 0, FD_F16 = 1, FD_BF16 = 2, FD_F64 = 3 } fd_dtype;

typedef enum fd_op_kind {
  FD_OP_EVAL = 0,     /* append each piece's tokens to its sequence, in one forward pass */
  FD_OP_RESET = 1,    /* empty `seq` */
  FD_OP_FORK = 2,     /* make `seq` a copy of sequence `source` */
  FD_OP_SAVE = 3,     /* copy `seq` to snapshot `source`, replacing it */
  FD_OP_RESTORE = 4,  /* make `seq` a copy of snapshot `source`, which stays usable */
  FD_OP_ROLLBACK = 5, /* remove the last `count` tokens of `seq` */
  FD_OP_GENERATE = 6  /* in `seq`, greedily continue the prompt in pieces[0], by at most `count` tokens */
} fd_op_kind;

/* What an engine can do beyond evaluating sequence 0. */
typedef enum fd_capability {
  FD_CAN_SEQUENCES = 1 << 0, /* sequences other than 0 */
  FD_CAN_BATCH = 1 << 1,     /* an eval of several pieces */
  FD_CAN_RESET = 1 << 2,
  FD_CAN_FORK = 1 << 3,
  FD_CAN_SNAPSHOT = 1 << 4, /* save and restore */
  FD_CAN_ROLLBACK = 1 << 5,
  FD_CAN_GENERATE = 1 << 6,
  /* The plugin finds its tensors in an engine that knows nothing of it. So a tensor with an impossible name
   * or shape counts as FD_ADAPTER_ERROR. */
  FD_IS_ADAPTER = 1 << 7,
  FD_CAN_PAD_LEFT = 1 << 8, /* an eval of one piece or several, with that fd_op.pad_side */
  FD_CAN_PAD_RIGHT = 1 << 9
} fd_capability;

typedef enum fd_pad_side { FD_PAD_NONE = 0, FD_PAD_LEFT = 1, FD_PAD_RIGHT = 2 } fd_pad_side;

typedef enum fd_kernels { FD_ON_CPU = 0, FD_ON_GPU = 1, FD_EMULATED = 2 } fd_kernels;

typedef struct fd_config {
  uint32_t size;
  const char* model;          /* a Hugging Face folder or a GGUF file */
  int32_t precision;          /* fd_dtype of the activations */
  int32_t sequences;          /* sequence numbers stay below this */
  int32_t context;            /* no sequence grows longer than this */
  int32_t taps;               /* 0: report only logits */
  const char* fault;          /* one of `faults` to plant, or NULL */
  int32_t fault_layer;        /* -1: the first layer that suits the fault */
  const char* const* options; /* the user's KEY=VALUE strings, then NULL. Refuse an unknown key */
} fd_config;

/* Owned by the engine, and valid until it is destroyed. */
typedef struct fd_info {
  uint32_t size;
  const char* name;
  const char* device;
  int32_t kernels;                /* fd_kernels */
  const char* precision;          /* JSON: the `precision` object of docs/formats.md */
  uint32_t capabilities;          /* fd_capability flags */
  int32_t max_rollback;           /* the largest `count` of a rollback; -1 for any */
  const char* const* conventions; /* names from `firstdiff list conventions`, then NULL. May be NULL */
} fd_info;

typedef struct fd_op {
  uint32_t size;
  int32_t kind; /* fd_op_kind */
  int32_t seq;
  int32_t source;
  int32_t count;
  /* A ragged batch: piece i is the next piece_lengths[i] of `tokens`, for sequence piece_seqs[i]. */
  int32_t pieces;
  const int32_t* piece_seqs;
  const int32_t* piece_lengths;
  const int32_t* tokens;
  int32_t stops; /* generate ends with the first of these tokens that it produces */
  const int32_t* stop_tokens;
  const char* name; /* of a forward pass inside generate, or NULL */
  /* A padded eval: the engine fills each piece up to pad_width, on that side, with tokens of its own choice.
   * They must change nothing, and no tensor that it sends has a row for them. `did` does not read these. */
  int32_t pad_side; /* fd_pad_side */
  int32_t pad_width;
} fd_op;

/* Dense and row-major, in host memory. An activation has one row per token of its piece, in any shape that
 * flattens to that; final_norm and logits may have the last row only. */
typedef struct fd_tensor {
  uint32_t size;
  int32_t seq;
  int32_t layer;     /* -1 for embed, final_norm and logits */
  const char* stage; /* as in `firstdiff list stages` */
  int32_t dtype;     /* fd_dtype */
  int32_t rank;
  const int64_t* shape;
  const void* data;
} fd_tensor;

typedef struct fd_sink {
  uint32_t size;
  void* context;
  void (*tensor)(void* context, const fd_tensor* tensor);
  /* In a rollback that runs tokens again: the position from which it did. */
  void (*recomputed)(void* context, int32_t position);
  /* In generate: call after each reset, restore, rollback, save and eval that the loop makes, once that
   * operation's tensors are sent. The harness calls `states` from inside. Snapshot numbers are the
   * engine's own here, apart from those of FD_OP_SAVE. */
  void (*did)(void* context, const fd_op* op);
  /* In generate: the next token, after `did` for the pass that chose it. */
  void (*token)(void* context, int32_t token);
  /* As `tensor`, with the place in your source that reports then show. FD_TAP calls it. */
  void (*tensor_at)(void* context, const fd_tensor* tensor, const char* file, int32_t line);
} fd_sink;

/* Sends a tensor, with the file and line at which this macro stands. A helper of your own that sends every
 * tensor should take those two from its caller, and pass them to fd_tap_at. */
#define FD_TAP(sink, ...) fd_tap_at(__FILE__, __LINE__, sink, __VA_ARGS__)

static inline void fd_tap_at(const char* file, int32_t line, const fd_sink* sink, const fd_tensor* tensor) {
  if (sink->size >= offsetof(fd_sink, tensor_at) + sizeof(sink->tensor_at) && sink->tensor_at) {
    sink->tensor_at(sink->context, tensor, file, line);
  } else {
    sink->tensor(sink->context, tensor);
  }
}

typedef struct fd_engine fd_engine;

typedef struct fd_plugin {
  uint32_t size;
  uint32_t abi_version; /* FD_ABI_VERSION */
  /* These return an fd_status. */
  int32_t (*create)(const fd_config* config, fd_engine** engine);
  int32_t (*apply)(fd_engine* engine, const fd_op* op, const fd_sink* sink);
  int32_t (*states)(fd_engine* engine, int32_t seq, const fd_sink* sink); /* may be NULL */
  const fd_info* (*info)(fd_engine* engine);
  void (*destroy)(fd_engine* engine); /* after the last step, unless one failed. May be NULL */
  const char* (*last_error)(void);    /* one line about the last status other than FD_OK */
  const char* (*faults)(void);        /* JSON: the faults that can be planted. May be NULL */
} fd_plugin;

__attribute__((visibility("default"))) const fd_plugin* firstdiff_plugin(void);

#ifdef __cplusplus
}
#endif

#endif
