// What the program that holds the command line brings to it.
#pragma once

#include <filesystem>
#include <functional>

#include "harness/runner/launcher.h"

namespace firstdiff::cli {

// Every member but `home` may be empty.
struct Host {
  std::filesystem::path home;  // holds the worker and our own plugins
  std::string call;            // what reproduces the job, where that is not a command line

  // The host's own engines. `find_engine` makes one in this process, and `find_worker` gives the command of a
  // worker that holds one. Both return nothing for any other name.
  std::vector<EngineListing> engines;
  std::function<EngineMaker(const std::string& name)> find_engine;
  std::function<std::vector<std::string>(const std::string& name)> find_worker;

  // `tokenizer` is a tokenizer.json that exists.
  std::function<Tokens(const std::filesystem::path& tokenizer, const std::string& text)> encode;
  std::function<std::string(const std::filesystem::path& tokenizer, const Tokens& tokens)> decode;
};

}  // namespace firstdiff::cli
