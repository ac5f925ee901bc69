// The command line, read into the parts that requests are made of.
#pragma once

#include <optional>
#include <string>

#include "harness/jobs/requests.h"

namespace firstdiff::cli {

struct Arguments {
  const Host* host = nullptr;
  std::string command;
  ModelChoice model;
  EngineChoice engine;
  ScenarioChoice scenario;  // other commands use its prompt or its seed
  Allowances allowances;
  Capture capture;
  PartChoice part;
  std::optional<TokenNumbers> stop;
  std::optional<double> max_kl;
  double atol = 0, rtol = 0;
  bool require_all = false;
  bool json = false;
  std::string out;
  std::vector<std::filesystem::path> traces;  // of check; the reports of merge
  std::string subject;                        // make-model: the preset; list: what; diff and weights: A
  std::string other;                          // diff and weights: B

  // A reference of the user's own may need no file.
  bool has_model() const {
    return !model.name.empty() ||
           (model.reference != "auto" && model.reference != "builtin" && model.reference != "transformers");
  }
};

// Nothing if help or the version was asked for, and printed. Throws InputError, and then leaves no earlier
// report in --out.
std::optional<Arguments> parse_arguments(int argc, const char* const* argv, const Host& host);

}  // namespace firstdiff::cli
