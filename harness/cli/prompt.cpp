#include "harness/cli/prompt.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "harness/cli/options.h"

namespace firstdiff::cli {
namespace {

namespace fs = std::filesystem;

fs::path tokenizer_file(const Arguments& a, const ModelFacts& model) {
  std::error_code ignored;
  fs::path file = a.tokenizer ? fs::path(*a.tokenizer) : model.path;
  if (!a.tokenizer || fs::is_directory(file, ignored)) file /= "tokenizer.json";
  if (fs::is_regular_file(file, ignored)) return file;
  if (a.tokenizer) throw InputError(file, "no such file");
  throw InputError(a.model, "has no tokenizer.json for --prompt; name one with --tokenizer");
}

}  // namespace

Tokens prompt_of(const Arguments& a, const ModelFacts& model) {
  if (a.tokens) return parse_tokens("--tokens", *a.tokens, model);
  if (!a.prompt) return {};
  const Tokens tokens = a.host->encode(tokenizer_file(a, model), *a.prompt);
  return parse_tokens("--prompt", fmt::format("{}", fmt::join(tokens, ",")), model);
}

std::optional<std::string> text_of(const Arguments& a, const ModelFacts& model, const Tokens& tokens) {
  if (!a.prompt && !a.tokenizer) return std::nullopt;
  return a.host->decode(tokenizer_file(a, model), tokens);
}

}  // namespace firstdiff::cli
