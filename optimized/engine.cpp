#include "optimized/engine.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/fingerprint.h"
#include "optimized/kernels/argmax.h"
#include "optimized/plan/refusals.h"
#include "optimized/sequences.h"
#include "reference/schema.h"

namespace firstdiff::gpu {
namespace {

constexpr size_t kCheckpoints = 4;

void require_valid(const EngineConfig& config) {
  if (config.precision != DType::bf16 && config.precision != DType::f16 && config.precision != DType::f32) {
    throw InputError("the CUDA engine takes precision bf16, f16 or f32; for f64 use the reference engine");
  }
  if (config.sequences < 1 || config.context < 1) {
    throw InputError(
        fmt::format("the CUDA engine needs at least 1 sequence and a context of 1, not {} and {}",
                    config.sequences, config.context));
  }
  parse_switches(config.options);
}

class CudaEngine : public Engine {
 public:
  CudaEngine(Model model, EngineConfig config, const Hooks& hooks)
      : model_(std::move(model)), config_(std::move(config)), sequences_(resources_, hooks.edit_plan) {
    generation_ = {
        .apply = [this](const Op& op, Sink& sink) { return perform(op, checkpoints_, sink); },
        .find = [this](const Tokens& prompt, size_t longest) { return prefixes_.find(prompt, longest); },
        .admit = [this](const Tokens& tokens) { return prefixes_.admit(tokens); },
    };
    if (hooks.edit_generation) hooks.edit_generation(generation_);
  }

  EngineInfo info() const override {
    const std::string_view activations = firstdiff::info(config_.precision).name;
    const std::string_view cache = cache_name(device_.switches().kv_cache);
    return {
        .name = is_emulated() ? "cuda-sim" : "cuda",
        .device = device_.name(),
        .kernels = is_emulated() ? FD_EMULATED : FD_ON_GPU,
        .precision =
            fmt::format(R"({{"activations":"{0}","accumulate":"f32","kv_cache":"{1}","conv_state":"{0}",)"
                        R"("shift_state":"{0}","recurrent_state":"f32","weights":"stored",)"
                        R"("prefill":{{"weights":"{0}"}},"stages":{{"logits":{{"weights":"stored"}}}}}})",
                        activations, cache.empty() ? activations : cache),
        .capabilities = FD_CAN_SEQUENCES | FD_CAN_BATCH | FD_CAN_RESET | FD_CAN_FORK | FD_CAN_SNAPSHOT |
                        FD_CAN_ROLLBACK | FD_CAN_GENERATE,
    };
  }

  void apply(const Op& op, Sink& sink) override { perform(op, snapshots_, sink); }
  void states(int seq, Sink& sink) override { sequences_.send_states(seq, sink); }

 private:
  // An eval hands back the greedy token after its last piece.
  std::optional<int32_t> perform(const Op& op, Snapshots& snapshots, Sink& sink) {
    switch (op.kind) {
      case OpKind::eval:
        if (const int32_t token = sequences_.eval(op.pieces, sink).back(); token != kNoToken) return token;
        break;
      case OpKind::reset:
        sequences_.reset(op.seq);
        break;
      case OpKind::fork:
        sequences_.fork(op.seq, op.source);
        break;
      case OpKind::save:
        sequences_.save(op.seq, snapshots, op.source);
        break;
      case OpKind::restore:
        sequences_.restore(op.seq, snapshots, op.source);
        break;
      case OpKind::rollback:
        sequences_.rollback(op.seq, op.count, sink);
        break;
      case OpKind::generate:
        require_valid_request(op);
        generate(op, generation_, sink);
        break;
    }
    return std::nullopt;
  }

  void require_valid_request(const Op& op) const {
    if (op.pieces.size() != 1) {
      throw std::invalid_argument(fmt::format("generate: takes one prompt, not {}", op.pieces.size()));
    }
    if (op.count < 0)
      throw std::invalid_argument(fmt::format("generate: cannot produce {} tokens", op.count));
    // The final token is not evaluated, so it takes no room.
    sequences_.require_fit("generate", op.seq, op.pieces.front().tokens, std::max(op.count, 1) - 1);
  }

  const Model model_;
  const EngineConfig config_;
  const Schema stages_ = reference::schema_of(model_);
  const Device device_{parse_switches(config_.options)};
  Weights weights_{device_};
  const StateStore state_{stages_, model_.cache_scales, config_, device_};
  const Resources resources_{model_, stages_, config_, device_, weights_, state_};
  Sequences sequences_;
  Snapshots snapshots_;    // the caller's
  Snapshots checkpoints_;  // the generation loop's
  PrefixCache prefixes_{kCheckpoints};
  GenerationParts generation_;
};

}  // namespace

Model open_model(const EngineConfig& config) {
  require_valid(config);
  require_device();
  return load_model_without_fingerprint(config.model);
}

std::unique_ptr<Engine> create_engine(Model model, const EngineConfig& config, const Hooks& hooks) {
  require_valid(config);
  require_plannable(model);
  try {
    return std::make_unique<CudaEngine>(std::move(model), config, hooks);
  } catch (const Unavailable& error) {
    // From here, Unavailable would mean that there is no GPU, and `auto` would go on to the emulator.
    throw InputError(config.model, std::string("it does not fit in the device's memory: ") + error.what());
  }
}

}  // namespace firstdiff::gpu
