#include "harness/jobs/prompt.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/text.h"

namespace firstdiff {
namespace {

// What a sequence was given from its start, until anything but more tokens came.
struct FirstTokens {
  int seq = 0;
  Tokens tokens;
  std::vector<int> steps;  // of each token
};

std::vector<FirstTokens> first_tokens_of(const Trace& trace) {
  std::vector<FirstTokens> all;
  std::map<int, std::optional<size_t>> growing;  // by sequence; none once it has gone on otherwise
  for (const Event& event : trace.header().events) {
    const Op& op = event.op;
    if (event.inner) continue;
    for (const Piece& piece : op.pieces) {
      const auto [place, is_new] = growing.try_emplace(piece.seq, all.size());
      if (is_new) all.push_back({piece.seq});
      const std::optional<size_t> index = place->second;
      if (!index) continue;
      FirstTokens& first = all[*index];
      first.tokens.insert(first.tokens.end(), piece.tokens.begin(), piece.tokens.end());
      first.steps.resize(first.tokens.size(), event.step);
    }
    if (op.kind == OpKind::reset) {
      growing.erase(op.seq);
    } else if (op.kind != OpKind::eval && op.kind != OpKind::save) {
      growing[op.seq].reset();
    }
  }
  return all;
}

// The prompt may come in any number of steps, and whatever follows the step that ends it is the output.
Tokens prompt_of(const FirstTokens& first, size_t length) {
  if (first.tokens.size() <= length) return first.tokens;
  const auto end = std::ranges::upper_bound(first.steps, first.steps[length - 1]);
  return {first.tokens.begin(), first.tokens.begin() + (end - first.steps.begin())};
}

// An engine may warm up first, or serve other prompts beside this one.
FirstTokens most_like(const Tokens& expected, const std::vector<FirstTokens>& all) {
  const auto likeness = [&](const FirstTokens& first) {
    const Tokens tokens = prompt_of(first, expected.size());
    std::set<Tokens::value_type> lacking(expected.begin(), expected.end());
    for (const auto token : tokens) lacking.erase(token);
    return std::pair(tokens == expected, -std::ssize(lacking));
  };
  return all.empty() ? FirstTokens() : *std::ranges::max_element(all, {}, likeness);
}

}  // namespace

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
  return compare(encoded(tokens()), tokens());
}

std::optional<TokenVerdict> ModelPrompt::check_tokens_of(const Trace& trace) const {
  if (!prompt_.text) return std::nullopt;
  const FirstTokens first = most_like(encoded(), first_tokens_of(trace));
  const Tokens expected = encoded(first.tokens), engine = prompt_of(first, expected.size());
  // An engine that died within its prompt has only not come to the rest.
  const bool is_cut_short = trace.header().is_partial() && engine.size() < expected.size() &&
                            std::equal(engine.begin(), engine.end(), expected.begin());
  if (is_cut_short) return std::nullopt;
  TokenVerdict verdict = compare(expected, engine);
  if (verdict.finding && !engine.empty()) {
    verdict.finding->step = first.steps[std::min<size_t>(*verdict.check.differs_at, engine.size() - 1)];
    verdict.finding->seq = first.seq;
  }
  return verdict;
}

TokenizerFile ModelPrompt::tokenizer() const {
  if (!prompt_.tokenizer) return {model_.path, name_};
  return {locate(*prompt_.tokenizer, host_.python, Python::Files::tokenizer), *prompt_.tokenizer};
}

Tokens ModelPrompt::encoded(const Tokens& engine) const {
  const Tokens tokens = host_.encode(tokenizer(), prompt_, engine);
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
