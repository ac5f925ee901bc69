// The reference, with engine options that change what is around it:
//   declare=JSON  it declares this precision, whatever it is asked for
//   fail=TEXT     its second step fails with this message, and the model's path
//   cut=FILE      it cuts this file short after its last step, which is taken to be its second
#include <filesystem>

#include "core/plugin.h"
#include "reference/engine.h"

namespace firstdiff {
namespace {

class Wayward : public Engine {
 public:
  explicit Wayward(EngineConfig config)
      : config_(std::move(config)), inner_(reference::make_engine(load_model(config_.model), config_.taps)) {}

  EngineInfo info() const override {
    EngineInfo info = inner_->info();
    if (config_.options.contains("declare")) info.precision = config_.options.at("declare");
    return info;
  }

  void apply(const Op& op, Sink& sink) override {
    inner_->apply(op, sink);
    if (++steps_ != 2) return;
    if (config_.options.contains("fail")) {
      throw std::runtime_error("/srv/alice/engine.cpp:7: " + config_.options["fail"] + " in " +
                               std::string(config_.model));
    }
    if (config_.options.contains("cut")) std::filesystem::resize_file(config_.options["cut"], 4096);
  }

  void states(int seq, Sink& sink) override { inner_->states(seq, sink); }

 private:
  EngineConfig config_;
  std::unique_ptr<Engine> inner_;
  int steps_ = 0;
};

}  // namespace
}  // namespace firstdiff

const fd_plugin* firstdiff_plugin() {
  using namespace firstdiff;
  return export_plugin([](const EngineConfig& config) -> std::unique_ptr<Engine> {
    return std::make_unique<Wayward>(config);
  });
}
