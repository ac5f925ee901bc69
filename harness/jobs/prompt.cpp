#include "harness/jobs/prompt.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace firstdiff {

void require_sound(const Prompt& prompt, const Host& host) {
  constexpr int kMaxDecode = 1 << 20;
  if (prompt.decode && (*prompt.decode < 0 || *prompt.decode > kMaxDecode))
    throw InputError(fmt::format("--decode must be from 0 to {}", kMaxDecode));
  if (prompt.chat && !prompt.text) throw InputError("--chat needs the user's message, as --prompt");
  if ((prompt.text || prompt.tokenizer) && !host.encode)
    throw InputError(host.python.needed_for(prompt.text ? "--prompt" : "--tokenizer"));
}

Tokens tokens_in(const ModelFacts& model, const std::string& option, const TokenNumbers& numbers) {
  if (numbers.empty()) throw InputError(option + " has no tokens");
  for (const int64_t token : numbers) {
    if (token < 0 || token >= model.vocab) {
      throw InputError(model.path, fmt::format("token {} of {} is outside the vocabulary of {}", token,
                                               option, counted(model.vocab, "token")));
    }
  }
  return {numbers.begin(), numbers.end()};
}

Tokens ModelPrompt::tokens() const {
  if (prompt_.tokens) return tokens_in(model_, "--tokens", *prompt_.tokens);
  return prompt_.text ? encoded() : Tokens();
}

std::string ModelPrompt::text_of(const Tokens& tokens) const { return host_.decode(tokenizer(), tokens); }

std::optional<TokenVerdict> ModelPrompt::check_given_tokens() const {
  if (!prompt_.text || !prompt_.tokens) return std::nullopt;
  return compare(encoded(), tokens());
}

// The prompt may come in any number of steps, and whatever follows the step that ends it is the output.
std::optional<TokenVerdict> ModelPrompt::check_tokens_of(const Trace& trace) const {
  if (!prompt_.text) return std::nullopt;
  const Tokens expected = encoded();
  Tokens engine;
  std::vector<int> steps;  // of each token
  std::optional<int> seq;
  for (const Event& event : trace.header().events) {
    const Op& op = event.op;
    if (event.inner) continue;
    if (!seq && !op.pieces.empty()) seq = op.pieces[0].seq;
    if (seq && op.pieces.empty() && op.seq == *seq && op.kind != OpKind::save) break;
    for (const Piece& piece : op.pieces) {
      if (piece.seq == seq) engine.insert(engine.end(), piece.tokens.begin(), piece.tokens.end());
    }
    steps.resize(engine.size(), event.step);
    if (engine.size() >= expected.size() || (op.kind == OpKind::generate && op.seq == seq)) break;
  }
  // An engine that died within its prompt has only not come to the rest.
  const bool is_cut_short = trace.header().is_partial() && engine.size() < expected.size() &&
                            std::equal(engine.begin(), engine.end(), expected.begin());
  if (is_cut_short) return std::nullopt;
  TokenVerdict verdict = compare(expected, engine);
  if (verdict.finding && !steps.empty()) {
    verdict.finding->step = steps[std::min<size_t>(*verdict.check.differs_at, steps.size() - 1)];
    verdict.finding->seq = *seq;
  }
  return verdict;
}

TokenizerFile ModelPrompt::tokenizer() const {
  if (!prompt_.tokenizer) return {model_.path, name_};
  return {locate(*prompt_.tokenizer, host_.python, Python::Files::tokenizer), *prompt_.tokenizer};
}

Tokens ModelPrompt::encoded() const {
  const Tokens tokens = host_.encode(tokenizer(), prompt_);
  return tokens_in(model_, "--prompt", {tokens.begin(), tokens.end()});
}

TokenVerdict ModelPrompt::compare(const Tokens& expected, const Tokens& engine) const {
  TokenVerdict verdict{{.tokens = static_cast<int>(expected.size())}};
  if (engine == expected) return verdict;
  const int at = static_cast<int>(std::ranges::mismatch(expected, engine).in1 - expected.begin());
  auto [message, pieces] = host_.explain_tokens(tokenizer(), prompt_, engine, at);
  verdict.check.differs_at = at;
  verdict.check.pieces = std::move(pieces);
  verdict.finding = {.cause = Cause::tokenizer,
                     .message = std::move(message),
                     .during = fmt::format("the prompt, position {}", at)};
  return verdict;
}

}  // namespace firstdiff
