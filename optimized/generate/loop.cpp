#include "optimized/generate/loop.h"

#include <algorithm>

namespace firstdiff::gpu {
namespace {

struct Loop {
  int seq;
  const GenerationParts& parts;
  Sink& sink;

  std::optional<int32_t> apply(const Op& op) const {
    const std::optional<int32_t> token = parts.apply(op, sink);
    sink.did(op);
    return token;
  }

  int32_t pass(const char* name, Tokens tokens) const {
    Op op = Op::eval(seq, std::move(tokens));
    op.name = name;
    const std::optional<int32_t> token = apply(op);
    if (!token) throw NoProgress("generate: the pass \"" + op.name + "\" handed back no token");
    return *token;
  }

  // Returns the first new token. Logits are not part of a checkpoint, so the last token of the prompt always
  // has to be evaluated: checkpoints are looked for, and left, before it.
  int32_t evaluate_prompt(const Tokens& prompt) const {
    const size_t last = prompt.size() - 1;
    size_t done = 0;
    if (const std::optional<Checkpoint> checkpoint = parts.find(prompt, last)) {
      apply({.kind = OpKind::restore, .seq = seq, .source = checkpoint->snapshot});
      done = checkpoint->length;
    } else {
      apply({.kind = OpKind::reset, .seq = seq});
    }
    if (done < last) {
      pass(kPrefillPass, {prompt.begin() + done, prompt.begin() + last});
      apply(
          {.kind = OpKind::save, .seq = seq, .source = parts.admit({prompt.begin(), prompt.begin() + last})});
      done = last;
    }
    return pass(kLastPromptTokenPass, {prompt.begin() + done, prompt.end()});
  }
};

}  // namespace

void generate(const Op& request, const GenerationParts& parts, Sink& sink) {
  const Loop loop{request.seq, parts, sink};
  int32_t token = loop.evaluate_prompt(request.pieces.front().tokens);
  for (int produced = 0; produced < request.count; ++produced) {
    if (produced > 0) token = loop.pass(kDecodePass, {token});
    sink.token(token);
    if (std::ranges::find(request.stop, token) != request.stop.end()) break;
  }
}

}  // namespace firstdiff::gpu
