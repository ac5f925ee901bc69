/* Writes a firstdiff dump folder. C99 or C++, on a POSIX system; there is nothing to link.
 *
 *   fd_dump dump;
 *   fd_dump_open(&dump, "dump", "{\"engine\": \"mine\", \"precision\": {\"activations\": \"f32\"}}");
 *   fd_dump_eval(&dump, 0, tokens, count);
 *   fd_dump_tensor(&dump, 0, layer, "output", FD_DUMP_F32, count, hidden, x);
 *   if (fd_dump_close(&dump) != 0) fprintf(stderr, "%s\n", fd_dump_error(&dump));
 *
 * Each function returns 0, or -1 on failure. After one failure every call fails, so it is enough to check
 * fd_dump_close. The folder is valid after every call: if the engine dies, what it wrote can be judged, and
 * is known to be partial. Use one fd_dump from one thread at a time. */
#ifndef FIRSTDIFF_DUMP_H
#define FIRSTDIFF_DUMP_H

#include <dirent.h>
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef enum fd_dump_dtype { FD_DUMP_F32 = 0, FD_DUMP_F16 = 1, FD_DUMP_BF16 = 2 } fd_dump_dtype;

typedef struct fd_dump fd_dump; /* defined below, so that it can be a variable; its fields are private */

/* Makes `folder`, whose parent must exist, or empties it of an earlier dump's steps. `fields` is a JSON
 * object of the manifest's keys other than "format" and "steps"; it needs "precision". */
static inline int fd_dump_open(fd_dump* dump, const char* folder, const char* fields);

/* Starts a step in which sequence `seq` evaluates `count` more tokens. */
static inline int fd_dump_eval(fd_dump* dump, int seq, const int32_t* tokens, int count);

/* Starts any other step, given as in a scenario file: {"op": "rollback", "seq": 0, "count": 2} */
static inline int fd_dump_step(fd_dump* dump, const char* json);

/* Adds a dense, row-major tensor in host memory to the current step. `layer` is -1 for embed, final_norm and
 * logits, and for a name that mapping.json explains. */
static inline int fd_dump_tensor(fd_dump* dump, int seq, int layer, const char* stage, fd_dump_dtype dtype,
                                 int64_t rows, int64_t columns, const void* data);

/* The same, with the place in your source that reports then show. A call of fd_dump_tensor gives its own. A
 * helper of yours that writes every tensor should take the two from its caller. `file` may be NULL. */
static inline int fd_dump_tensor_at(const char* file, int line, fd_dump* dump, int seq, int layer,
                                    const char* stage, fd_dump_dtype dtype, int64_t rows, int64_t columns,
                                    const void* data);

/* Marks the dump as whole unless a call failed, and frees its memory. Call it even if fd_dump_open failed. */
static inline int fd_dump_close(fd_dump* dump);

/* One line about the first failure, or "". It outlasts fd_dump_close. */
static inline const char* fd_dump_error(const fd_dump* dump);

/* Names that end in an underscore are private. */
/* NOLINTBEGIN(modernize-use-nullptr): this is also C */

enum { FD_DUMP_PATH_ = 4096 };

typedef struct fd_dump_text_ {
  char* data;
  size_t size;
} fd_dump_text_;

struct fd_dump {
  char folder[FD_DUMP_PATH_ - 512]; /* leaves room for any file name */
  char error[FD_DUMP_PATH_ + 256];
  fd_dump_text_ fields, steps; /* of the manifest, without their brackets */
  fd_dump_text_ header;        /* of the step's safetensors file, without its closing brace */
  FILE* file;                  /* NULL until the step's first tensor */
  uint64_t room;               /* for the header, which is padded with spaces and grows in place */
  uint64_t data_size;
  int step;     /* -1 before the first */
  int step_seq; /* whose tensors need no prefix; -1 for none */
};

static inline const char* fd_dump_error(const fd_dump* dump) { return dump->error; }

static inline int fd_dump_status_(const fd_dump* dump) { return dump->error[0] ? -1 : 0; }

static inline int fd_dump_fail_(fd_dump* dump, const char* subject, const char* cause) {
  if (!dump->error[0]) snprintf(dump->error, sizeof dump->error, "%.4095s: %.250s", subject, cause);
  return -1;
}

/* Whether a call may go ahead. */
static inline int fd_dump_ready_(fd_dump* dump) {
  if (!dump->fields.data) fd_dump_fail_(dump, "fd_dump", "the dump is not open");
  return !dump->error[0];
}

static inline const char* fd_dump_path_(const fd_dump* dump, const char* name, char* path) {
  snprintf(path, FD_DUMP_PATH_, "%.3583s/%.255s", dump->folder, name);
  return path;
}

static inline int fd_dump_append_(fd_dump* dump, fd_dump_text_* text, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int size = vsnprintf(NULL, 0, format, arguments);
  va_end(arguments);
  char* data = size < 0 ? NULL : (char*)realloc(text->data, text->size + (size_t)size + 1);
  if (!data) return fd_dump_fail_(dump, dump->folder, "out of memory");
  va_start(arguments, format);
  vsnprintf(data + text->size, (size_t)size + 1, format, arguments);
  va_end(arguments);
  text->data = data;
  text->size += (size_t)size;
  return 0;
}

/* Appends what lies between the braces of a JSON object. */
static inline int fd_dump_members_(fd_dump* dump, fd_dump_text_* text, const char* json) {
  const char* spaces = " \t\r\n";
  const char* first = json + strspn(json, spaces);
  const char* last = strrchr(json, '}');
  if (*first != '{' || !last || last[1 + strspn(last + 1, spaces)]) {
    return fd_dump_fail_(dump, json, "not a JSON object");
  }
  return fd_dump_append_(dump, text, "%.*s", (int)(last - first - 1), first + 1);
}

/* A file is written under another name and then renamed, so no reader sees half of it. */
static inline FILE* fd_dump_stage_(fd_dump* dump) {
  char staged[FD_DUMP_PATH_];
  FILE* file = fopen(fd_dump_path_(dump, ".staged", staged), "w+b");
  if (!file) fd_dump_fail_(dump, staged, strerror(errno));
  return file;
}

static inline int fd_dump_publish_(fd_dump* dump, FILE* file, const char* name) {
  char staged[FD_DUMP_PATH_], path[FD_DUMP_PATH_];
  fd_dump_path_(dump, ".staged", staged);
  fd_dump_path_(dump, name, path);
  if (dump->error[0] || fflush(file) != 0 || ferror(file) || rename(staged, path) != 0) {
    fd_dump_fail_(dump, path, strerror(errno));
    remove(staged);
  }
  return fd_dump_status_(dump);
}

static inline int fd_dump_manifest_(fd_dump* dump, int unfinished) {
  FILE* file = fd_dump_ready_(dump) ? fd_dump_stage_(dump) : NULL;
  if (!file) return -1;
  fprintf(file, "{\"format\": \"firstdiff-dump/1\",\n %s,%s\n \"steps\": [%s]}\n", dump->fields.data,
          unfinished ? "\n \"unfinished\": true," : "", dump->steps.data ? dump->steps.data : "");
  fd_dump_publish_(dump, file, "manifest.json");
  if (fclose(file) != 0) fd_dump_fail_(dump, dump->folder, strerror(errno));
  return fd_dump_status_(dump);
}

/* 1 if the folder has a dump's manifest, 0 if it has no manifest, -1 if it has some other program's. */
static inline int fd_dump_find_manifest_(fd_dump* dump) {
  char path[FD_DUMP_PATH_], start[4096];
  FILE* file = fopen(fd_dump_path_(dump, "manifest.json", path), "rb");
  if (!file) return errno == ENOENT ? 0 : fd_dump_fail_(dump, path, strerror(errno));
  start[fread(start, 1, sizeof start - 1, file)] = 0;
  fclose(file);
  if (strstr(start, "\"firstdiff-dump/")) return 1;
  return fd_dump_fail_(dump, path, "not the manifest of a dump; choose another folder");
}

/* Fails at a step file that this header cannot have written. Removes the others if `clear` is set. */
static inline int fd_dump_old_steps_(fd_dump* dump, int was_dump, int clear) {
  char path[FD_DUMP_PATH_];
  DIR* folder = opendir(dump->folder);
  if (!folder) return fd_dump_fail_(dump, dump->folder, strerror(errno));
  for (const struct dirent* entry = readdir(folder); entry && !dump->error[0]; entry = readdir(folder)) {
    const char* suffix = entry->d_name + strspn(entry->d_name, "0123456789");
    const int ours = strcmp(suffix, ".safetensors") == 0;
    if (suffix == entry->d_name || !(ours || !*suffix || strcmp(suffix, ".npz") == 0)) continue;
    fd_dump_path_(dump, entry->d_name, path);
    if (!ours || !was_dump) {
      fd_dump_fail_(dump, path, "this would be taken for a step; remove it, or choose another folder");
    } else if (clear && remove(path) != 0) {
      fd_dump_fail_(dump, path, strerror(errno));
    }
  }
  closedir(folder);
  return fd_dump_status_(dump);
}

static inline int fd_dump_open(fd_dump* dump, const char* folder, const char* fields) {
  const uint16_t one = 1;
  memset(dump, 0, sizeof *dump);
  dump->step = -1;
  dump->room = 4096;
  if (!folder || !fields) return fd_dump_fail_(dump, "fd_dump_open", "an argument is NULL");
  if (!*(const unsigned char*)&one) return fd_dump_fail_(dump, folder, "needs a little-endian machine");
  if (strlen(folder) >= sizeof dump->folder) return fd_dump_fail_(dump, folder, "the path is too long");
  memcpy(dump->folder, folder, strlen(folder));
  if (fd_dump_members_(dump, &dump->fields, fields) != 0) return -1;
  if (!strstr(fields, "\"precision\"")) return fd_dump_fail_(dump, fields, "\"precision\" is missing");
  if (mkdir(folder, 0777) != 0 && errno != EEXIST) return fd_dump_fail_(dump, folder, strerror(errno));

  const int was_dump = fd_dump_find_manifest_(dump);
  if (was_dump < 0 || fd_dump_old_steps_(dump, was_dump, 0) != 0) return -1;
  /* The manifest goes first: one with no steps makes a reader refuse any old file that is still there. */
  return fd_dump_manifest_(dump, 1) != 0 ? -1 : fd_dump_old_steps_(dump, was_dump, 1);
}

static inline void fd_dump_end_file_(fd_dump* dump) {
  if (dump->file && fclose(dump->file) != 0) fd_dump_fail_(dump, dump->folder, strerror(errno));
  dump->file = NULL;
  dump->header.size = 0;
  dump->data_size = 0;
}

static inline int fd_dump_start_step_(fd_dump* dump, int seq) {
  fd_dump_end_file_(dump);
  if (!fd_dump_ready_(dump)) return -1;
  dump->step_seq = seq;
  return fd_dump_append_(dump, &dump->steps, ++dump->step > 0 ? ",\n  {" : "\n  {");
}

static inline int fd_dump_eval(fd_dump* dump, int seq, const int32_t* tokens, int count) {
  if (seq < 0 || !tokens || count < 1) {
    return fd_dump_fail_(dump, "fd_dump_eval", "needs a sequence from 0 up, and at least one token");
  }
  if (fd_dump_start_step_(dump, seq) != 0) return -1;
  fd_dump_append_(dump, &dump->steps, "\"op\": \"eval\", \"seq\": %d, \"tokens\": [", seq);
  for (int i = 0; i < count; ++i) {
    fd_dump_append_(dump, &dump->steps, i + 1 < count ? "%ld, " : "%ld]}", (long)tokens[i]);
  }
  return fd_dump_manifest_(dump, 1);
}

static inline int fd_dump_step(fd_dump* dump, const char* json) {
  if (!json) return fd_dump_fail_(dump, "fd_dump_step", "the step is NULL");
  if (fd_dump_start_step_(dump, -1) != 0) return -1;
  fd_dump_members_(dump, &dump->steps, json);
  fd_dump_append_(dump, &dump->steps, "}");
  return fd_dump_manifest_(dump, 1);
}

/* Replaces the step's file, if it has one yet, by a copy with room for `needed` bytes of header. */
static inline int fd_dump_make_room_(fd_dump* dump, const char* name, uint64_t needed) {
  char block[16384];
  FILE *old = dump->file, *file = fd_dump_stage_(dump);
  if (!file) return -1;
  setvbuf(file, NULL, _IONBF, 0); /* a buffer could split a header entry over two writes */
  if (old && fseek(old, (long)(8 + dump->room), SEEK_SET) != 0) fd_dump_fail_(dump, name, strerror(errno));
  while (dump->room < needed) dump->room *= 4;
  fwrite(&dump->room, 8, 1, file);
  fprintf(file, "%s%-*s", dump->header.data, (int)(dump->room - dump->header.size), "}");
  if (old) {
    for (size_t size; (size = fread(block, 1, sizeof block, old)) > 0;) fwrite(block, 1, size, file);
    if (ferror(old)) fd_dump_fail_(dump, name, strerror(errno));
    fclose(old);
  }
  dump->file = file;
  return fd_dump_publish_(dump, file, name);
}

/* Writes the tensor's name, in quotes, to `key`. */
static inline int fd_dump_key_(fd_dump* dump, int seq, int layer, const char* stage, char* key) {
  char seq_prefix[24] = "", layer_prefix[24] = "";
  if (!*stage || strlen(stage) > 200) return fd_dump_fail_(dump, stage, "a name must have 1 to 200 bytes");
  for (const char* c = stage; *c; ++c) {
    if (*c == '"' || *c == '\\' || (unsigned char)*c < ' ') {
      return fd_dump_fail_(dump, "fd_dump_tensor", "a name cannot hold quotes, backslashes or line breaks");
    }
  }
  if (seq != dump->step_seq) snprintf(seq_prefix, sizeof seq_prefix, "seq.%d.", seq);
  if (layer >= 0) snprintf(layer_prefix, sizeof layer_prefix, "layers.%d.", layer);
  snprintf(key, 256, "\"%s%s%.200s\"", seq_prefix, layer_prefix, stage);
  return 0;
}

/* Writes a tensor's member "tapped_at", after a comma. A long path keeps its end. The header must be UTF-8,
 * and a path may be in any encoding, so what is not ASCII becomes '?'. */
static inline void fd_dump_place_(const char* file, int line, char* place) {
  char path[201];
  size_t size = 0;
  *place = 0;
  if (!file || !*file || line < 1) return;
  if (strlen(file) >= sizeof path) file += strlen(file) - (sizeof path - 1);
  for (; *file; ++file) {
    const int is_plain = *file >= ' ' && *file <= '~' && *file != '"';
    path[size++] = (char)(*file == '\\' ? '/' : is_plain ? *file : '?');
  }
  snprintf(place, 256, ",\"tapped_at\":\"%.*s:%d\"", (int)size, path, line);
}

static inline int fd_dump_tensor_at(const char* file, int line, fd_dump* dump, int seq, int layer,
                                    const char* stage, fd_dump_dtype dtype, int64_t rows, int64_t columns,
                                    const void* data) {
  static const char* const types[] = {"F32", "F16", "BF16"};
  char key[256], place[256], entry[768], name[32], path[FD_DUMP_PATH_];
  if (!fd_dump_ready_(dump)) return -1;
  if (!stage) return fd_dump_fail_(dump, "fd_dump_tensor", "the stage is NULL");
  if (dump->step < 0) return fd_dump_fail_(dump, stage, "no step has been started");
  if (seq < 0 || layer < -1) return fd_dump_fail_(dump, stage, "no such sequence or layer");
  if ((unsigned)dtype > FD_DUMP_BF16) return fd_dump_fail_(dump, stage, "not an fd_dump_dtype");
  if (rows < 0 || columns < 1 || rows > INT64_MAX / 4 / columns) {
    return fd_dump_fail_(dump, stage, "impossible rows or columns");
  }
  if (rows > 0 && !data) return fd_dump_fail_(dump, stage, "the data is NULL");
  if (fd_dump_key_(dump, seq, layer, stage, key) != 0) return -1;
  if (dump->header.size == 0 && fd_dump_append_(dump, &dump->header, "{") != 0) return -1;
  if (strstr(dump->header.data, key)) return fd_dump_fail_(dump, key, "written twice in one step");

  const uint64_t size = (uint64_t)(rows * columns) * (dtype == FD_DUMP_F32 ? 4 : 2);
  const uint64_t end = dump->data_size + size;
  fd_dump_place_(file, line, place);
  snprintf(entry, sizeof entry,
           "%s%s:{\"dtype\":\"%s\",\"shape\":[%lld,%lld],\"data_offsets\":[%llu,%llu]%s}}",
           dump->header.size > 1 ? "," : "", key, types[dtype], (long long)rows, (long long)columns,
           (unsigned long long)dump->data_size, (unsigned long long)end, place);
  snprintf(name, sizeof name, "%d.safetensors", dump->step);
  const size_t length = strlen(entry); /* with the closing brace of the header */
  const uint64_t needed = dump->header.size + length;
  if ((!dump->file || needed > dump->room) && fd_dump_make_room_(dump, name, needed) != 0) return -1;

  /* The values reach the file before the entry that lists them, which takes a single write. */
  FILE* out = dump->file;
  if (fseek(out, 0, SEEK_END) != 0 || (size > 0 && fwrite(data, 1, (size_t)size, out) != size) ||
      fseek(out, (long)(8 + dump->header.size), SEEK_SET) != 0 || fwrite(entry, 1, length, out) != length) {
    return fd_dump_fail_(dump, fd_dump_path_(dump, name, path), strerror(errno));
  }
  dump->data_size = end;
  return fd_dump_append_(dump, &dump->header, "%.*s", (int)length - 1, entry);
}

static inline int fd_dump_tensor(fd_dump* dump, int seq, int layer, const char* stage, fd_dump_dtype dtype,
                                 int64_t rows, int64_t columns, const void* data) {
  return fd_dump_tensor_at(NULL, 0, dump, seq, layer, stage, dtype, rows, columns, data);
}
#define fd_dump_tensor(...) fd_dump_tensor_at(__FILE__, __LINE__, __VA_ARGS__)

static inline int fd_dump_close(fd_dump* dump) {
  fd_dump_end_file_(dump);
  const int status = fd_dump_manifest_(dump, 0);
  free(dump->fields.data);
  free(dump->steps.data);
  free(dump->header.data);
  memset(&dump->fields, 0, sizeof dump->fields);
  dump->steps = dump->header = dump->fields;
  return status;
}

/* NOLINTEND(modernize-use-nullptr) */
#endif
