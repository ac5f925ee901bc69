/* llama-dump MODEL FOLDER [--bug]: runs a prompt and three decode steps, and writes a dump folder. */
#include <firstdiff_dump.h>

#include "llama.h"

enum { PROMPT = 7, TOKENS = 10, BUG_LAYER = 2 };

static void write_tensor(const char* file, int line, void* dump, int layer, const char* stage, int rows,
                         int columns, const float* values) {
  fd_dump_tensor_at(file, line, dump, 0, layer, stage, FD_DUMP_F32, rows, columns, values);
}

static void step(Llama* llama, fd_dump* dump, const int32_t* tokens, int count) {
  fd_dump_eval(dump, 0, tokens, count);
  llama_eval(llama, tokens, count);
  llama_tap_states(llama);
}

int main(int argc, char** argv) {
  const int bug = argc == 4 && strcmp(argv[3], "--bug") == 0;
  if (argc != 3 && !bug) {
    fputs("usage: llama-dump MODEL FOLDER [--bug]\n", stderr);
    return 2;
  }
  Llama llama;
  fd_dump dump;
  const char* error = llama_load(&llama, argv[1], TOKENS);
  if (!error) {
    llama.tap = write_tensor;
    llama.tap_context = &dump;
    if (bug) llama.bug_layer = BUG_LAYER;

    int32_t tokens[TOKENS];
    for (int i = 0; i < TOKENS; ++i) tokens[i] = (5 + 37 * i) % llama.vocab;
    fd_dump_open(&dump, argv[2], "{\"engine\": \"example llama\", \"precision\": " LLAMA_PRECISION "}");
    step(&llama, &dump, tokens, PROMPT);
    for (int i = PROMPT; i < TOKENS; ++i) step(&llama, &dump, &tokens[i], 1);
    if (fd_dump_close(&dump) != 0) error = fd_dump_error(&dump);
  }
  if (error) fprintf(stderr, "llama-dump: %s\n", error);
  llama_free(&llama);
  return error ? 1 : 0;
}
