// All that the plugin does to a context of llama.cpp, short of driving it: it learns the build's ways,
// declares the arithmetic, and reads activations and states. The context is the plugin's own, or another
// program's.
#pragma once

#include <memory>

#include "harness/adapters/llama/probe.h"

namespace firstdiff::llama {

class Reader {
 public:
  // `weights` is `config.model` as llama.cpp has loaded it. Throws as `probe` does.
  Reader(Model model, llama_model& weights, const EngineConfig& config, const Settings& settings);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  const Schema& table() const { return table_; }
  // The context must be made with these as its callback. Null if no activations are wanted.
  Taps* taps() { return taps_.get(); }
  const std::string& precision() const { return precision_; }
  const std::vector<std::string>& conventions() const { return probed_.conventions; }
  const std::string& gpu() const { return probed_.placements.prefill.gpu; }  // empty if none runs a node

  void send_states(llama_context& context, int seq, Sink& sink) const;

 private:
  Model model_;
  Schema table_;
  Probed probed_;
  std::unique_ptr<Taps> taps_;
  std::string precision_;
};

}  // namespace firstdiff::llama
