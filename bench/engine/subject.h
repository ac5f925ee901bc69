// An engine with taps off, whose plans and device can be seen.
#pragma once

#include "fixtures/models/recipe.h"
#include "optimized/engine.h"

namespace firstdiff::bench {

// The shape of QRWKV6-32B, which is too large to be a preset.
models::Recipe qrwkv6_32b();

// That of Qwen3.5-35B-A3B, which has experts.
models::Recipe qwen3_5_35b();

class Subject {
 public:
  static constexpr int kDecodeRoom = 256;  // the tokens that may follow a prompt

  // Runs a prompt and one more token, which gives both plans.
  Subject(std::string name, Model model, int prompt, int sequences = 1);
  Subject(const Subject&) = delete;
  Subject& operator=(const Subject&) = delete;

  void reset();
  void prefill() { eval(prompt); }
  void decode() { eval(1); }
  void eval(int count, int sequences = 1);  // tokens of each
  const gpu::Device& device() const { return *device_; }

  const std::string name;
  const int prompt;
  gpu::Plan prefill_plan, decode_plan;  // of the prompt, and of one sequence
  gpu::Plan newest_plan;                // of either kind

 private:
  int vocab_;
  const gpu::Device* device_ = nullptr;
  std::unique_ptr<Engine> engine_;
};

}  // namespace firstdiff::bench
