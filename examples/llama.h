/* A llama in plain C and float32, standing in for your engine. All that it does for firstdiff is call TAP
 * after each stage. dump.c writes those tensors to a folder, and plugin.c hands them over live. */
#ifndef LLAMA_H
#define LLAMA_H

#include <math.h>

#include "checkpoint.h"

#define LLAMA_PRECISION "{\"activations\": \"f32\"}"

enum { MAX_LAYERS = 64 };

/* `layer` is -1 for embed, final_norm and logits. */
typedef void Tap(const char* file, int line, void* context, int layer, const char* stage, int rows,
                 int columns, const float* values);

typedef struct Linear {
  const float *weight, *bias; /* [outputs, inputs], and [outputs] or NULL */
  int outputs, inputs;
} Linear;

typedef struct Layer {
  const float *mixer_norm, *mlp_norm;
  Linear q, k, v, out, gate, up, down;
  float *k_cache, *v_cache; /* [position, key/value head, size] */
} Layer;

typedef struct Llama {
  Checkpoint checkpoint;
  int vocab, hidden, ffn, heads, kv_heads, head_size, depth;
  float eps, theta;
  const float *embedding, *final_norm;
  Linear head;
  Layer layers[MAX_LAYERS];

  int context, length;                    /* the room for tokens, and how many there are */
  float *x, *normed, *a, *b, *c, *scores; /* x is the residual stream; the others are scratch */
  float* memory;                          /* owns those and the caches */
  int bug_layer;                          /* the layer that has the planted bug, or -1 */
  Tap* tap;
  void* tap_context;
} Llama;

/* A macro, so that a report can show the line of each tap. */
#define TAP(m, ...) (m)->tap(__FILE__, __LINE__, (m)->tap_context, __VA_ARGS__)

static float dot(const float* a, const float* b, int size) {
  float sum = 0;
  for (int i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

static void linear(const Linear* w, const float* x, int rows, float* y) {
  for (int t = 0; t < rows; ++t, x += w->inputs) {
    for (int o = 0; o < w->outputs; ++o) {
      *y++ = dot(w->weight + o * w->inputs, x, w->inputs) + (w->bias ? w->bias[o] : 0);
    }
  }
}

static void rms_norm(const Llama* m, const float* weight, const float* x, int rows, float* y) {
  for (int t = 0; t < rows; ++t, x += m->hidden) {
    const float scale = 1 / sqrtf(dot(x, x, m->hidden) / m->hidden + m->eps);
    for (int i = 0; i < m->hidden; ++i) *y++ = weight[i] * x[i] * scale;
  }
}

static void rope(const Llama* m, float* x, int rows, int heads, int first_position) {
  const int half = m->head_size / 2;
  for (int t = 0; t < rows; ++t) {
    for (int h = 0; h < heads; ++h, x += m->head_size) {
      for (int i = 0; i < half; ++i) {
        const float angle = (first_position + t) * powf(m->theta, -(float)i / half);
        const float u = x[i], v = x[i + half];
        x[i] = u * cosf(angle) - v * sinf(angle);
        x[i + half] = u * sinf(angle) + v * cosf(angle);
      }
    }
  }
}

/* y = softmax(q·K / sqrt(d)) V, for one query head over the first `visible` positions. */
static void attend(const Llama* m, const Layer* w, const float* q, int head, int visible, float* y) {
  const int d = m->head_size, stride = m->kv_heads * d, offset = head / (m->heads / m->kv_heads) * d;
  float largest = -INFINITY, sum = 0;
  for (int p = 0; p < visible; ++p) {
    m->scores[p] = dot(q, w->k_cache + p * stride + offset, d) / sqrtf(d);
    largest = fmaxf(largest, m->scores[p]);
  }
  for (int p = 0; p < visible; ++p) sum += m->scores[p] = expf(m->scores[p] - largest);
  for (int i = 0; i < d; ++i) {
    y[i] = 0;
    for (int p = 0; p < visible; ++p) y[i] += m->scores[p] / sum * w->v_cache[p * stride + offset + i];
  }
}

static void attention(Llama* m, int layer, int rows) {
  const Layer* w = &m->layers[layer];
  const int q_width = w->q.outputs, kv_width = w->k.outputs;
  float *q = m->a, *k = w->k_cache + m->length * kv_width, *v = w->v_cache + m->length * kv_width;
  rms_norm(m, w->mixer_norm, m->x, rows, m->normed);
  TAP(m, layer, "mixer_norm", rows, m->hidden, m->normed);
  linear(&w->q, m->normed, rows, q);
  linear(&w->k, m->normed, rows, k);
  linear(&w->v, m->normed, rows, v);
  TAP(m, layer, "q_proj", rows, q_width, q);
  TAP(m, layer, "k_proj", rows, kv_width, k);
  TAP(m, layer, "v_proj", rows, kv_width, v);

  /* The planted bug: a decode step counts its own token among those before it. */
  const int position = m->length + (layer == m->bug_layer && rows == 1);
  rope(m, q, rows, m->heads, position);
  rope(m, k, rows, m->kv_heads, position);
  TAP(m, layer, "q_rope", rows, q_width, q);
  TAP(m, layer, "k_rope", rows, kv_width, k);

  for (int t = 0; t < rows; ++t) {
    for (int h = 0; h < m->heads; ++h) {
      const int at = t * q_width + h * m->head_size;
      attend(m, w, q + at, h, m->length + t + 1, m->b + at);
    }
  }
  TAP(m, layer, "attn", rows, q_width, m->b);
  linear(&w->out, m->b, rows, m->c);
  TAP(m, layer, "mixer_out", rows, m->hidden, m->c);
  for (int i = 0; i < rows * m->hidden; ++i) m->x[i] += m->c[i];
  TAP(m, layer, "mixer_residual", rows, m->hidden, m->x);
}

static void mlp(Llama* m, int layer, int rows) {
  const Layer* w = &m->layers[layer];
  rms_norm(m, w->mlp_norm, m->x, rows, m->normed);
  TAP(m, layer, "mlp_norm", rows, m->hidden, m->normed);
  linear(&w->gate, m->normed, rows, m->a);
  linear(&w->up, m->normed, rows, m->b);
  TAP(m, layer, "mlp_gate", rows, m->ffn, m->a);
  TAP(m, layer, "mlp_up", rows, m->ffn, m->b);
  for (int i = 0; i < rows * m->ffn; ++i) m->a[i] = m->a[i] / (1 + expf(-m->a[i])) * m->b[i];
  TAP(m, layer, "mlp_act", rows, m->ffn, m->a);
  linear(&w->down, m->a, rows, m->c);
  TAP(m, layer, "mlp_out", rows, m->hidden, m->c);
  for (int i = 0; i < rows * m->hidden; ++i) m->x[i] += m->c[i];
  TAP(m, layer, "output", rows, m->hidden, m->x);
}

/* Appends tokens to the sequence. They must be in the vocabulary and fit the context. */
static void llama_eval(Llama* m, const int32_t* tokens, int rows) {
  for (int t = 0; t < rows; ++t) {
    memcpy(m->x + t * m->hidden, m->embedding + tokens[t] * m->hidden, m->hidden * sizeof(float));
  }
  TAP(m, -1, "embed", rows, m->hidden, m->x);
  for (int layer = 0; layer < m->depth; ++layer) {
    attention(m, layer, rows);
    mlp(m, layer, rows);
  }
  m->length += rows;
  rms_norm(m, m->final_norm, m->x + (rows - 1) * m->hidden, 1, m->normed);
  TAP(m, -1, "final_norm", 1, m->hidden, m->normed);
  linear(&m->head, m->normed, 1, m->a);
  TAP(m, -1, "logits", 1, m->vocab, m->a);
}

static void llama_tap_states(const Llama* m) {
  for (int layer = 0; layer < m->depth; ++layer) {
    const Layer* w = &m->layers[layer];
    TAP(m, layer, "k_cache", m->length, w->k.outputs, w->k_cache);
    TAP(m, layer, "v_cache", m->length, w->v.outputs, w->v_cache);
  }
}

static const float* load_weight(Llama* m, int layer, const char* module, const char* part, int count) {
  char name[128];
  snprintf(name, sizeof name, "model.layers.%d.%s.%s", layer, module, part);
  return checkpoint_tensor(&m->checkpoint, name, count);
}

static Linear load_linear(Llama* m, int layer, const char* module, int outputs, int inputs) {
  const int is_biased = strstr(m->checkpoint.config, "\"attention_bias\": true") != NULL;
  return (Linear){load_weight(m, layer, module, "weight", outputs * inputs),
                  is_biased ? load_weight(m, layer, module, "bias", outputs) : NULL, outputs, inputs};
}

static void load_weights(Llama* m) {
  Checkpoint* c = &m->checkpoint;
  const int q_width = m->heads * m->head_size, kv_width = m->kv_heads * m->head_size;
  m->embedding = checkpoint_tensor(c, "model.embed_tokens.weight", m->vocab * m->hidden);
  m->final_norm = checkpoint_tensor(c, "model.norm.weight", m->hidden);
  m->head = (Linear){checkpoint_tensor(c, "lm_head.weight", m->vocab * m->hidden), NULL, m->vocab, m->hidden};
  for (int i = 0; i < m->depth; ++i) {
    m->layers[i] = (Layer){.mixer_norm = load_weight(m, i, "input_layernorm", "weight", m->hidden),
                           .mlp_norm = load_weight(m, i, "post_attention_layernorm", "weight", m->hidden),
                           .q = load_linear(m, i, "self_attn.q_proj", q_width, m->hidden),
                           .k = load_linear(m, i, "self_attn.k_proj", kv_width, m->hidden),
                           .v = load_linear(m, i, "self_attn.v_proj", kv_width, m->hidden),
                           .out = load_linear(m, i, "self_attn.o_proj", m->hidden, q_width),
                           .gate = load_linear(m, i, "mlp.gate_proj", m->ffn, m->hidden),
                           .up = load_linear(m, i, "mlp.up_proj", m->ffn, m->hidden),
                           .down = load_linear(m, i, "mlp.down_proj", m->hidden, m->ffn)};
  }
}

/* Every buffer gets the same size, which is enough for any of them. */
static void allocate(Llama* m) {
  float** scratch[] = {&m->x, &m->normed, &m->a, &m->b, &m->c, &m->scores};
  const size_t count = sizeof scratch / sizeof scratch[0];
  const size_t size = (size_t)m->context * (m->hidden + m->ffn + m->heads * m->head_size) + m->vocab;
  float* next = m->memory = calloc((count + 2 * m->depth) * size, sizeof(float));
  if (!next) {
    checkpoint_fail(&m->checkpoint, "out of memory", "for the caches");
    return;
  }
  for (size_t i = 0; i < count; ++i, next += size) *scratch[i] = next;
  for (int i = 0; i < m->depth; ++i, next += 2 * size) {
    m->layers[i].k_cache = next;
    m->layers[i].v_cache = next + size;
  }
}

/* Returns NULL, or why it failed. Call llama_free either way. */
static const char* llama_load(Llama* m, const char* folder, int context) {
  *m = (Llama){.context = context, .bug_layer = -1};
  Checkpoint* c = &m->checkpoint;
  checkpoint_open(c, folder);
  m->vocab = checkpoint_setting(c, "vocab_size");
  m->hidden = checkpoint_setting(c, "hidden_size");
  m->ffn = checkpoint_setting(c, "intermediate_size");
  m->heads = checkpoint_setting(c, "num_attention_heads");
  m->kv_heads = checkpoint_setting(c, "num_key_value_heads");
  if (!c->error[0])
    m->head_size =
        strstr(c->config, "\"head_dim\"") ? (int)checkpoint_setting(c, "head_dim") : m->hidden / m->heads;
  m->depth = checkpoint_setting(c, "num_hidden_layers");
  m->eps = checkpoint_setting(c, "rms_norm_eps");
  m->theta = checkpoint_setting(c, "rope_theta");
  if (m->depth > MAX_LAYERS) checkpoint_fail(c, "too many layers in", folder);
  if (!c->error[0]) load_weights(m);
  if (!c->error[0]) allocate(m);
  return c->error[0] ? c->error : NULL;
}

static void llama_free(Llama* m) {
  checkpoint_close(&m->checkpoint);
  free(m->memory);
}

#endif
