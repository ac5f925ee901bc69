#include "harness/cli/command_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/text.h"

namespace firstdiff::cli {
namespace {

std::string shell_word(const std::string& word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-./:=+,").find(static_cast<char>(c)) != std::string::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, plain)) return word;
  // In $'...', the \xNN that stands for a control character means that character again.
  const bool escapes = printable(word, word.size()) != word;
  std::string inside;
  for (const char c : word) {
    if (c == '\'' && !escapes) inside += "'\\'";  // closes, adds a quote, and opens again
    if ((c == '\'' || c == '\\') && escapes) inside += '\\';
    inside += c;
  }
  return escapes ? "$'" + printable(inside, inside.size()) + "'" : "'" + inside + "'";
}

class ShellLine {
 public:
  void add(const std::string& word) { text += (text.empty() ? "" : " ") + shell_word(word); }
  void add_path(const std::string& path) {
    if (!path.empty()) add(path.starts_with('-') ? "./" + path : path);
  }

  // An option that has its default value is left out.
  template <class Value>
  void option(const std::string& name, const Value& value, const Value& unset = {}) {
    if (value == unset) return;
    const std::string word = fmt::format("{}", value);
    if (!word.starts_with('-')) add(name);
    add(word.starts_with('-') ? name + "=" + word : word);
  }
  template <class Value>
  void option(const std::string& name, const std::optional<Value>& value) {
    if (value) option(name, fmt::format("{}", *value));
  }

  std::string text;
};

}  // namespace

std::string command_text(const Arguments& a) {
  const Arguments defaults;
  ShellLine line;
  line.add(a.program);
  line.add(a.command);
  line.option("--model", a.model);
  line.option("--engine", a.engine, defaults.engine);
  line.option("--precision", a.precision);
  line.option("--scenario", a.scenario, defaults.scenario);
  line.option("--tokens", a.tokens);
  line.option("--prompt", a.prompt);
  line.option("--tokenizer", a.tokenizer);
  line.option("--decode", a.decode);
  line.option("--seed", a.seed);
  line.option("--fault", a.fault);
  for (const std::string& option : a.engine_options) line.option("--engine-option", option);
  for (const std::string& name : a.conventions) line.option("--convention", name);
  if (a.no_conventions) line.add("--no-conventions");
  line.option("--waivers", a.waivers);
  line.option("--timeout", a.timeout);
  line.option("--max-kl", a.max_kl);
  if (a.require_all) line.add("--require-all");
  line.option("--layers", a.layers);
  line.option("--stages", a.stages);
  line.option("--states-every", a.states_every, defaults.states_every);
  line.option("--atol", a.atol);
  line.option("--rtol", a.rtol);
  line.add_path(a.subject);
  line.add_path(a.other);
  return line.text;
}

PrivateTexts private_texts(Arguments a) {
  PrivateTexts texts;
  if (a.program.starts_with('/')) a.program = "firstdiff";
  std::string none;
  for (std::string* path : {&a.model, &a.engine, &a.scenario, &a.waivers, &a.subject, &a.other, &a.out,
                            a.tokenizer ? &*a.tokenizer : &none})
    texts.paths.push_back(std::exchange(*path, without_folders(*path)));
  for (std::string& option : a.engine_options) {
    const size_t value = option.find('=') + 1;
    texts.values.push_back(option.substr(value));
    option = option.substr(0, value) + "...";
  }
  if (a.tokens) a.tokens = "...";
  if (a.prompt) a.prompt = "...";
  // A host's own call cannot be taken apart, so it is shown only if it has no list, mapping or object.
  const std::string& call = a.host->call;
  const bool plain =
      !call.empty() && !a.tokens && call.find_first_of("([{<", call.find('(') + 1) == std::string::npos;
  texts.command = plain ? call : command_text(a);
  return texts;
}

}  // namespace firstdiff::cli
