#include "bench/engine/subject.h"

namespace firstdiff::bench {
namespace {

// An operation that launches nothing.
struct NoteDevice {
  const gpu::Device** device;
};

void enqueue(const NoteDevice& params, const gpu::Device& device) { *params.device = &device; }

struct Discard : Sink {
  void tensor(int /*seq*/, TensorId /*id*/, const TensorView& /*value*/) override {}
};

}  // namespace

models::Recipe qrwkv6_32b() {
  return {.family = models::Family::rwkv6qwen2,
          .dtype = DType::bf16,
          .layers = std::string(64, 'R'),
          .hidden = 5120,
          .feed_forward = 27648,
          .vocab = 152064,
          .heads = 40,
          .kv_heads = 8,
          .head_size = 128,
          .shift_rank = 64,
          .decay_rank = 128};
}

Subject::Subject(std::string name, Model model, int prompt)
    : name(std::move(name)), prompt(prompt), vocab_(model.vocab) {
  const auto keep_plan = [this](gpu::Plan& plan) {
    if (plan.kind == gpu::PlanKind::prefill && prefill_plan.operations.empty()) prefill_plan = plan;
    if (plan.kind != gpu::PlanKind::decode) return;
    decode_plan = plan;
    plan.operations.push_back(gpu::Operation::of(kNoLayer, "device", NoteDevice{&device_}));
  };
  engine_ = gpu::create_engine(
      std::move(model),
      {.context = prompt + kDecodeRoom, .taps = false, .options = gpu::options_from_environment()},
      {keep_plan});
  prefill();
  decode();
}

void Subject::reset() {
  Discard sink;
  engine_->apply({OpKind::reset}, sink);
}

void Subject::eval(int count) {
  Tokens tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = (7 + 97 * i) % vocab_;
  Discard sink;
  engine_->apply(Op::eval(0, std::move(tokens)), sink);
}

}  // namespace firstdiff::bench
