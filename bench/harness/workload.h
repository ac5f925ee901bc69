#pragma once

#include "bench/harness/measured_process.h"
#include "core/temp_dir.h"

namespace firstdiff::bench {

constexpr int kPromptTokens = 64, kDecodeSteps = 16;

struct Workload {
  std::string preset = "Qwen3.5-0.8B";
  std::string engine = "cuda-sim";
  std::string precision = "bf16";
  int decode = kDecodeSteps;
  size_t layers = 0;  // 0 for all
  bool outputs_only = false;
  std::string fault;
  bool with_peer = false;
  double target = 0;       // the most time, as a share of the peer's
  bool by_source = false;  // against the PyTorch reference, in the peer's Python
};

// A checkpoint, and an engine's trace of it.
// If FIRSTDIFF_BENCH_DIR names a folder, the checkpoints and the emulated engine's traces stay there for the
// next run.
struct RecordedRun {
  explicit RecordedRun(const Workload& workload);

  const TempDir scratch{std::filesystem::temp_directory_path()};
  std::string model, trace;
  Cost cost;
};

}  // namespace firstdiff::bench
