// Between text and tokens, with the host's tokenizer.
#pragma once

#include "core/model/model.h"
#include "harness/cli/arguments.h"

namespace firstdiff::cli {

// From --tokens or --prompt; empty if neither was given.
Tokens prompt_of(const Arguments& a, const ModelFacts& model);

// Nothing unless --prompt or --tokenizer was given.
std::optional<std::string> text_of(const Arguments& a, const ModelFacts& model, const Tokens& tokens);

}  // namespace firstdiff::cli
