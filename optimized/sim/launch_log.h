// Which kernels the emulator runs, and with what shapes.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace firstdiff::sim {

struct Launch {
  std::string kernel;  // demangled, from the program's symbol table; "cublasGemmEx" for that call
  size_t blocks = 0;
  unsigned threads = 0;
  size_t shared_bytes = 0;
  bool overlapped = false;  // whether a GPU may start it before the launch before it has ended
};

// Notes every launch that runs while it lives, each replay of a graph included. Only one may live at a time.
class LaunchLog {
 public:
  // A dry run checks launches and copies but performs none, and leaves allocations untouched. So a model of
  // any size costs neither time nor memory. Its device has as many multiprocessors as an H100.
  enum Mode { kRun, kDryRun };
  static constexpr int kDryRunMultiprocessors = 132;

  explicit LaunchLog(Mode mode = kRun);
  ~LaunchLog();
  LaunchLog(const LaunchLog&) = delete;
  LaunchLog& operator=(const LaunchLog&) = delete;

  // The launches since the last call.
  std::vector<Launch> take();

 private:
  friend bool is_dry_run();
  friend void log_launch(const void* kernel, Launch launch);

  Mode mode_;
  std::vector<Launch> launches_;
};

// For the runtime. The log finds the name of `kernel`, and a null one is a product of cuBLAS.
bool is_dry_run();
void log_launch(const void* kernel, Launch launch);

}  // namespace firstdiff::sim
