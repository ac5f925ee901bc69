/* model.py in C. `./port N` plants bug N. */
#include <firstdiff_dump.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { V = 50, D = 32, H = 48, L = 3, MAX_T = 8 };
enum { NONE, ROLL_IN_PLACE, TANH_GELU, SHIFT_NOT_KEPT, NO_BIAS };
typedef struct {
  float norm1[D], mix[D], value[D * D], forget[D * D], forget_bias[D], gate[D * D], out[D * D];
  float norm2[D], up[H * D], down[D * H];
} Block;
static struct {
  float embed[V][D];
  Block blocks[L];
  float norm[D], head[V * D];
} w;
static float states[L][D], previous[L][D];
static int bug;
static fd_dump dump;
#define TAP(layer, name, columns, data) fd_dump_tensor(&dump, 0, layer, name, FD_DUMP_F32, T, columns, data)

static void linear(int T, int rows, int columns, const float* m, const float* x, float* y) {
  for (int t = 0; t < T; ++t)
    for (int r = 0; r < rows; ++r) {
      float sum = 0;
      for (int c = 0; c < columns; ++c) sum += m[r * columns + c] * x[t * columns + c];
      y[t * rows + r] = sum;
    }
}

static void norm(int T, const float* weight, const float* x, float* y) {
  for (int t = 0; t < T; ++t, x += D, y += D) {
    float sum = 0;
    for (int c = 0; c < D; ++c) sum += x[c] * x[c];
    for (int c = 0; c < D; ++c) y[c] = x[c] / sqrtf(sum / D + 1e-5f) * weight[c];
  }
}

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }
static float gelu(float x) {
  return .5f * x *
         (1 + (bug == TANH_GELU ? tanhf(.7978845608f * (x + .044715f * x * x * x)) : erff(x / sqrtf(2))));
}

static void block(int l, int T, float* x) {
  const Block* b = &w.blocks[l];
  float n[MAX_T * D], m[MAX_T * D], v[MAX_T * D], f[MAX_T * D], g[MAX_T * D], y[MAX_T * D], u[MAX_T * H];
  float *state = states[l], old[D];
  if (bug == SHIFT_NOT_KEPT) memset(previous[l], 0, sizeof old);
  norm(T, b->norm1, x, n);
  for (int i = 0; i < T * D; ++i) {
    m[i] = n[i] + b->mix[i % D] * (previous[l][i % D] - n[i]);
    previous[l][i % D] = n[i];
  }
  linear(T, D, D, b->value, m, v);
  linear(T, D, D, b->forget, m, f);
  for (int i = 0; i < T * D && bug != NO_BIAS; ++i) f[i] += b->forget_bias[i % D];
  linear(T, D, D, b->gate, m, g);
  for (int t = 0; t < T; ++t) {
    memcpy(old, state, sizeof old);
    for (int c = 0, i = t * D; c < D; ++c, ++i) {
      const float rolled = (bug == ROLL_IN_PLACE ? state : old)[(c + D - 1) % D];
      state[c] = sigmoid(f[i]) * rolled + (1 - sigmoid(f[i])) * v[i];
      m[i] = state[c] / (1 + fabsf(state[c])) * g[i] * sigmoid(g[i]);
    }
  }
  linear(T, D, D, b->out, m, y);
  TAP(l, "norm1", D, n);
  TAP(l, "echo.value", D, v);
  TAP(l, "echo.forget", D, f);
  TAP(l, "echo.gate", D, g);
  TAP(l, "echo.out", D, y);
  for (int i = 0; i < T * D; ++i) x[i] += y[i];
  norm(T, b->norm2, x, n);
  linear(T, H, D, b->up, n, u);
  TAP(l, "norm2", D, n);
  TAP(l, "up", H, u);
  for (int i = 0; i < T * H; ++i) u[i] = gelu(u[i]);
  linear(T, D, H, b->down, u, y);
  TAP(l, "down", D, y);
  for (int i = 0; i < T * D; ++i) x[i] += y[i];
  TAP(l, "output", D, x);
}

static void eval(const int32_t* tokens, int T) {
  float x[MAX_T * D], n[MAX_T * D], logits[MAX_T * V];
  fd_dump_eval(&dump, 0, tokens, T);
  for (int t = 0; t < T; ++t) memcpy(x + t * D, w.embed[tokens[t]], sizeof w.embed[0]);
  for (int l = 0; l < L; ++l) block(l, T, x);
  norm(T, w.norm, x, n);
  linear(T, V, D, w.head, n, logits);
  TAP(-1, "logits", V, logits);
}

int main(int argc, char** argv) {
  const int32_t tokens[] = {5, 9, 2, 41, 17, 7, 30, 11};
  FILE* file = fopen("weights.bin", "rb");
  if (!file || fread(&w, sizeof w, 1, file) != 1) return fputs("run model.py first\n", stderr), 2;
  bug = argc > 1 ? atoi(argv[1]) : NONE;
  fd_dump_open(&dump, "dump", "{\"engine\": \"port.c\", \"precision\": {\"activations\": \"f32\"}}");
  eval(tokens, 5);
  for (int t = 5; t < 8; ++t) eval(tokens + t, 1);
  return fd_dump_close(&dump) ? fprintf(stderr, "%s\n", fd_dump_error(&dump)), 2 : 0;
}
