#include "bench/engine/subject.h"

#include "optimized/plan/fuse.h"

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

models::Recipe qwen3_5_35b() {
  models::Recipe recipe = models::recipe_of("Qwen3.5-4B");
  recipe.family = models::Family::qwen3_5_moe;
  recipe.layers += "DDDADDDA";
  recipe.hidden = 2048;
  recipe.tied = false;
  recipe.kv_heads = 2;
  recipe.experts = 256;
  recipe.used_experts = 8;
  recipe.expert_width = recipe.feed_forward = 512;
  return recipe;
}

Subject::Subject(std::string name, Model model, int prompt, int sequences)
    : name(std::move(name)), prompt(prompt), vocab_(model.vocab) {
  const auto keep_plan = [this](gpu::Plan& plan) {
    if (plan.kind == gpu::PlanKind::prefill && prefill_plan.operations.empty()) prefill_plan = plan;
    if (plan.kind == gpu::PlanKind::prefill || plan.kind == gpu::PlanKind::decode) newest_plan = plan;
    if (plan.kind != gpu::PlanKind::decode || !decode_plan.operations.empty()) return;
    decode_plan = plan;
    plan.operations.push_back(gpu::Operation::of(kNoLayer, "device", NoteDevice{&device_}));
  };
  engine_ = gpu::create_engine(std::move(model),
                               {.sequences = sequences,
                                .context = prompt + kDecodeRoom,
                                .taps = false,
                                .options = gpu::options_from_environment()},
                               {keep_plan});
  prefill();
  decode();
  if (device().switches().tuned) gpu::fuse_neighbours(decode_plan);  // as the engine did after the hook
}

void Subject::reset() {
  Discard sink;
  engine_->apply({OpKind::reset}, sink);
}

void Subject::eval(int count, int sequences) {
  Tokens tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = (7 + 97 * i) % vocab_;
  Discard sink;
  Op op;
  for (int seq = 0; seq < sequences; ++seq) op.pieces.push_back({seq, tokens});
  engine_->apply(op, sink);
}

}  // namespace firstdiff::bench
