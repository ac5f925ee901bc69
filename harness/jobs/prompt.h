// From a prompt, as the user gave it, to tokens; and whether an engine's own tokens are the tokenizer's.
#pragma once

#include "harness/jobs/requests.h"

namespace firstdiff {

// These throw InputError.

// It needs no model, so it can come before the wait for one.
void require_sound(const Prompt& prompt, const Host& host);

// `option` gave the numbers.
Tokens tokens_in(const ModelFacts& model, const std::string& option, const TokenNumbers& numbers);

// A prompt for one model, which the user called `name`.
class ModelPrompt {
 public:
  ModelPrompt(const Prompt& prompt, std::string name, const ModelFacts& model, const Host& host)
      : prompt_(prompt), name_(std::move(name)), model_(model), host_(host) {}

  Tokens tokens() const;  // those that were given, or else the text's; empty if there is neither
  std::string text_of(const Tokens& tokens) const;

  // Each returns nothing unless the prompt has a text. The first compares it with the tokens that were given
  // beside it, and the second with the start of the trace's sequence that is most like it.
  std::optional<TokenVerdict> check_given_tokens() const;
  std::optional<TokenVerdict> check_tokens_of(const Trace& trace) const;

 private:
  TokenizerFile tokenizer() const;
  Tokens encoded(const Tokens& engine = {}) const;
  TokenVerdict compare(const Tokens& expected, const Tokens& engine) const;

  const Prompt& prompt_;
  std::string name_;
  const ModelFacts& model_;
  const Host& host_;
};

}  // namespace firstdiff
