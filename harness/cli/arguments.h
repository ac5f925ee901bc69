// The command line, as typed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/cli/host.h"

namespace firstdiff::cli {

struct Arguments {
  std::string program;  // as it was called
  const Host* host = nullptr;
  std::string command;
  std::string model;
  std::string engine = "auto";
  std::string precision;  // empty for the command's default
  std::string scenario = "basic";
  std::optional<std::string> tokens, stop, prompt, tokenizer;
  std::optional<int> decode;
  uint64_t seed = 0;
  std::string fault;
  std::optional<double> timeout, max_kl;
  std::string out;
  bool json = false;
  bool require_all = false;
  std::vector<std::string> engine_options, conventions;
  bool no_conventions = false;
  std::string waivers;
  std::optional<std::string> layers, stages;
  int states_every = 1;
  double atol = 0, rtol = 0;
  std::string subject;  // check: the trace; make-model: the preset; list: what; diff and weights: A
  std::string other;    // diff and weights: B
};

// Whether the command's --out is a folder for reports.
inline bool keeps_reports(const std::string& command) {
  return command == "run" || command == "check" || command == "diff";
}

// Nothing if help or the version was asked for, and printed. Throws InputError, and then leaves no earlier
// report in --out.
std::optional<Arguments> parse_arguments(int argc, const char* const* argv, const Host& host);

}  // namespace firstdiff::cli
