#include "harness/cli/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "core/error.h"
#include "harness/cli/prompt.h"
#include "harness/jobs/model_source.h"

namespace firstdiff::cli {

EngineOptions engine_options(const Arguments& a) {
  EngineOptions options{.home = a.host->home, .engine = a.engine, .fault = a.fault};
  if (a.host->find_engine) options.make = a.host->find_engine(a.engine);
  if (a.host->find_worker) options.worker = a.host->find_worker(a.engine);
  if (!a.precision.empty()) {
    const auto type = parse_float_type(a.precision);
    if (!type || type == DType::f64)
      throw InputError(fmt::format("--precision {}: expected bf16, f16 or f32", a.precision));
    options.precision = *type;
  }
  options.capture = parse_capture(a.layers, a.stages, a.states_every);
  options.timeout = a.timeout.value_or(options.timeout);
  for (const std::string& option : a.engine_options) {
    const size_t equals = option.find('=');
    if (equals == 0 || equals == std::string::npos)
      throw InputError(fmt::format("--engine-option {}: expected KEY=VALUE", option));
    options.options[option.substr(0, equals)] = option.substr(equals + 1);
  }
  return options;
}

CheckOptions check_options(const Arguments& a) {
  CheckOptions options{.max_kl = a.max_kl, .no_conventions = a.no_conventions};
  options.conventions = a.conventions;
  if (!a.waivers.empty()) options.waivers = read_waivers(a.waivers);
  return options;
}

std::vector<Scenario> scenarios_of(const Arguments& a, const ModelFacts& model, const Reference* reference) {
  return select_scenarios(a.scenario, model.vocab,
                          {a.seed, prompt_of(a, model), a.decode, greedy_of(reference)});
}

Tokens parse_tokens(const std::string& option, const std::string& text, const ModelFacts& model) {
  std::string spaced = text;
  std::ranges::replace_if(
      spaced, [](char c) { return std::string_view(",;[](){}").find(c) != std::string::npos; }, ' ');
  std::istringstream words(spaced);
  Tokens tokens;
  for (std::string word; words >> word;) {
    int32_t token = -1;  // stays so if the number is too large
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), token);
    if (end != word.data() + word.size())
      throw InputError(fmt::format("{}: '{}' is not a token number", option, word));
    if (token < 0 || token >= model.vocab) {
      throw InputError(model.path, fmt::format("token {} of {} is outside the vocabulary of {} tokens", word,
                                               option, model.vocab));
    }
    tokens.push_back(token);
  }
  if (tokens.empty()) throw InputError(option + " has no tokens");
  return tokens;
}

}  // namespace firstdiff::cli
