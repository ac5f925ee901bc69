/* Just enough of a reader for what `firstdiff make-model` writes for tiny:llama:plain and tiny:llama. It
 * searches the JSON rather than parsing it, and takes float32 only. Your engine has a real one. */
#ifndef CHECKPOINT_H
#define CHECKPOINT_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Checkpoint {
  char *config, *weights; /* whole files */
  size_t config_size, weights_size;
  char error[256]; /* the first failure, or "" */
} Checkpoint;

static void checkpoint_fail(Checkpoint* c, const char* cause, const char* subject) {
  if (!c->error[0]) snprintf(c->error, sizeof c->error, "%.80s %.160s", cause, subject);
}

static char* checkpoint_file(Checkpoint* c, const char* folder, const char* name, size_t* size) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "rb");
  const long length = file && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
  char* bytes = length >= 8 && fseek(file, 0, SEEK_SET) == 0 ? calloc(length + 1, 1) : NULL;
  *size = bytes ? fread(bytes, 1, length, file) : 0;
  if (!bytes || *size != (size_t)length) checkpoint_fail(c, "cannot read", path);
  if (file) fclose(file);
  return bytes;
}

static void checkpoint_open(Checkpoint* c, const char* folder) {
  c->config = checkpoint_file(c, folder, "config.json", &c->config_size);
  c->weights = checkpoint_file(c, folder, "model.safetensors", &c->weights_size);
  if (!c->error[0] && !strstr(c->config, "\"llama\"")) checkpoint_fail(c, "not a llama:", folder);
}

static void checkpoint_close(Checkpoint* c) {
  free(c->config);
  free(c->weights);
}

/* A positive number from config.json. */
static float checkpoint_setting(Checkpoint* c, const char* name) {
  char key[64];
  snprintf(key, sizeof key, "\"%s\":", name);
  const char* at = c->error[0] ? NULL : strstr(c->config, key);
  const float value = at ? strtof(at + strlen(key), NULL) : 0;
  if (!(value > 0)) checkpoint_fail(c, "config.json has no", name);
  return value;
}

static const float* checkpoint_tensor(Checkpoint* c, const char* name, size_t count) {
  char key[192];
  snprintf(key, sizeof key, "\"%.160s\":{\"data_offsets\":[", name);
  const char* at = c->error[0] ? NULL : strstr(c->weights + 8, key);
  if (at) {
    uint64_t header;
    memcpy(&header, c->weights, 8);
    char* comma;
    const uint64_t begin = strtoull(at + strlen(key), &comma, 10), end = strtoull(comma + 1, NULL, 10);
    const uint64_t rest = c->weights_size - 8;
    if (header <= rest && end <= rest - header && begin <= end && end - begin == count * sizeof(float)) {
      return (const float*)(c->weights + 8 + header + begin);
    }
  }
  checkpoint_fail(c, "no float32 tensor of the right size is named", name);
  return NULL;
}

#endif
