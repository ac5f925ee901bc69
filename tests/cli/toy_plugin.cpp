// The reference, as a user's plugin that misbehaves in the way that `--engine-option does=...` says.
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "core/plugin.h"
#include "reference/engine.h"

namespace firstdiff {
namespace {

// Passes on nothing but generated tokens, shifted by an amount.
struct TokensOnly : Sink {
  TokensOnly(Sink& sink, int shift) : sink(sink), shift(shift) {}
  void tensor(int, TensorId, const TensorView&) override {}
  void token(int32_t token) override { sink.token((token + shift) % 256); }

  Sink& sink;
  int shift;
};

class Toy : public Engine {
 public:
  explicit Toy(EngineConfig config)
      : does_(config.options["does"]),
        pid_file_(config.options["pids"]),
        farewell_file_(config.options["farewell"]),
        inner_(reference::make_engine(load_model(config.model), config.taps)) {
    std::puts("chatter on stdout");
    if (does_ == "crash-loading") std::raise(SIGSEGV);
    if (does_ == "throw-then-no-batch" && config.sequences > 1) std::raise(SIGSEGV);
    if (does_ == "throw-loading") throw std::runtime_error("unknown tensor");
  }

  ~Toy() override {
    if (does_.ends_with("crash-destroying")) std::raise(SIGSEGV);
    if (!farewell_file_.empty()) std::ofstream(farewell_file_, std::ios::app) << step_ << " steps\n";
  }

  EngineInfo info() const override {
    EngineInfo info = inner_->info();
    info.name = "toy\x1b[31m";
    if (does_.starts_with("little")) info.capabilities = FD_CAN_RESET | FD_CAN_ROLLBACK;
    if (does_ == "little") info.max_rollback = 4;
    if (does_ == "adapter-wrong-shape") info.capabilities |= FD_IS_ADAPTER;
    return info;
  }

  void apply(const Op& op, Sink& sink) override {
    if (step_++ == 2) misbehave(sink);
    TokensOnly quiet(sink, does_ == "wrong-tokens" ? 1 : 0);
    inner_->apply(op, silent() ? quiet : sink);
  }

  void states(int seq, Sink& sink) override {
    if (!silent()) inner_->states(seq, sink);
  }

 private:
  bool silent() const { return does_ == "silence" || does_ == "wrong-tokens"; }

  void misbehave(Sink& sink) const {
    const Tensor odd = Tensor::from_values(DType::f32, {3}, std::vector<double>(3));
    if (does_ == "crash") std::raise(SIGSEGV);
    if (does_ == "exit") _exit(0);
    if (does_ == "throw" || does_ == "throw-then-no-batch") throw std::runtime_error("out of luck");
    if (does_ == "adapter-throw") throw AdapterError("unknown graph");
    if (does_ == "no-memory") throw std::bad_alloc();
    if (does_ == "no-memory-in-thread") std::thread([] { throw std::bad_alloc(); }).join();
    if (does_ == "killed") std::raise(SIGKILL);
    if (does_ == "flood" && std::puts(std::string(1 << 20, 'x').c_str()) < 0) std::abort();
    if (does_.ends_with("wrong-shape")) sink.tensor(0, {0, Stage::input}, odd.view());
    if (does_ == "bad-pointer") {
      const void* unreadable = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      sink.tensor(0, {0, Stage::input},
                  {DType::f32, {1, 64}, {static_cast<const std::byte*>(unreadable), 256}});
    }
    if (does_ == "wrong-name") sink.tensor(0, {0, Stage::scan}, odd.view());
    if (does_ != "hang") return;
    const pid_t child = fork();
    if (child != 0) std::ofstream(pid_file_) << getpid() << ' ' << child << '\n';
    for (;;) pause();
  }

  std::string does_, pid_file_, farewell_file_;
  std::unique_ptr<Engine> inner_;
  int step_ = 0;
};

}  // namespace
}  // namespace firstdiff

const fd_plugin* firstdiff_plugin() {
  using namespace firstdiff;
  return export_plugin(
      [](const EngineConfig& config) -> std::unique_ptr<Engine> { return std::make_unique<Toy>(config); });
}
