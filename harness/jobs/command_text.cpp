#include "harness/jobs/command_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "core/text.h"

namespace firstdiff {
namespace {

// Writes a command twice: whole, and as it may be posted. An option that has its default value is left out.
class CommandWriter {
 public:
  CommandWriter(const Host& host, const std::string& command) : call_(host.call) {
    add(host.program, host.program.starts_with('/') ? "firstdiff" : host.program);
    add(command, command);
  }

  void flag(const std::string& name, bool given) {
    if (given) add(name, name);
  }

  template <class Value>
  void option(const std::string& name, const Value& value, const Value& unset = {}) {
    if (value != unset) add_option(name, fmt::format("{}", value), fmt::format("{}", value));
  }
  template <class Value>
  void option(const std::string& name, const std::optional<Value>& value) {
    if (value) option(name, fmt::format("{}", *value));
  }

  // The user's own data, which is not posted.
  void secret(const std::string& name, const std::string& value) {
    has_secret_ = true;
    add_option(name, value, "...");
  }

  void engine_option(const std::string& key, const std::string& value) {
    texts_.values.push_back(value);
    add_option("--engine-option", key + "=" + value, key + "=...");
  }

  // An option whose value may be a path.
  void path(const std::string& name, const std::string& value, const std::string& unset = {}) {
    texts_.paths.push_back(value);
    if (value != unset) add_option(name, value, without_folders(value));
  }

  void operand(const std::string& value) {
    texts_.paths.push_back(value);
    const std::string word = value.starts_with('-') ? "./" + value : value;
    add(word, without_folders(word));
  }

  Reproduction finish(const std::filesystem::path& out) && {
    texts_.paths.push_back(out);
    if (call_.empty()) return {std::move(whole_), std::move(texts_)};
    // A host's own call cannot be taken apart, so it is posted only if it has no list, mapping or object.
    if (!has_secret_ && call_.find_first_of("([{<", call_.find('(') + 1) == std::string::npos)
      texts_.command = call_;
    return {call_, std::move(texts_)};
  }

 private:
  static void append(std::string& line, const std::string& word) {
    line += (line.empty() ? "" : " ") + shell_word(word);
  }
  static void append(std::string& line, const std::string& name, const std::string& value) {
    if (!value.starts_with('-')) append(line, name);
    append(line, value.starts_with('-') ? name + "=" + value : value);
  }

  void add(const std::string& word, const std::string& posted) {
    append(whole_, word);
    append(texts_.command, posted);
  }
  void add_option(const std::string& name, const std::string& value, const std::string& posted) {
    append(whole_, name, value);
    append(texts_.command, name, posted);
  }

  std::string call_, whole_;
  PrivateTexts texts_;
  bool has_secret_ = false;
};

void write_model(CommandWriter& line, const ModelChoice& model) {
  line.path("--model", model.name);
  line.option("--reference", model.reference, ModelChoice().reference);
  line.flag("--trust-remote-code", model.trust_remote_code);
}

void write_text(CommandWriter& line, const Prompt& prompt) {
  if (prompt.text) line.secret("--prompt", *prompt.text);
  line.flag("--chat", prompt.chat);
  line.path("--tokenizer", prompt.tokenizer.value_or(""));
}

// A command line cannot hold a scenario, waivers or a mapping that is given as a value, so it names a file.
void write_scenario(CommandWriter& line, const ScenarioChoice& scenario) {
  const auto* given = std::get_if<Scenario>(&scenario.which);
  line.path("--scenario", given ? given->name + ".json" : std::get<std::string>(scenario.which), "basic");
  const Prompt& prompt = scenario.prompt;
  if (prompt.tokens) line.secret("--tokens", fmt::format("{}", fmt::join(*prompt.tokens, ",")));
  write_text(line, prompt);
  line.option("--decode", prompt.decode);
  line.option("--seed", scenario.seed);
}

void write_allowances(CommandWriter& line, const Allowances& allowances) {
  for (const std::string& name : allowances.conventions) line.option("--convention", name);
  line.flag("--no-conventions", allowances.no_conventions);
  if (const auto* file = std::get_if<std::filesystem::path>(&allowances.waivers)) {
    line.path("--waivers", *file);
  } else if (!std::get<std::vector<Waiver>>(allowances.waivers).empty()) {
    line.path("--waivers", "waivers.json");
  }
  if (const auto* file = std::get_if<std::filesystem::path>(&allowances.mapping))
    line.path("--mapping", *file);
  if (std::holds_alternative<std::string>(allowances.mapping)) line.path("--mapping", "mapping.json");
}

void write_capture(CommandWriter& line, const Capture& capture) {
  std::vector<std::string_view> stages(capture.stages.size());
  std::ranges::transform(capture.stages, stages.begin(), [](Stage stage) { return name_of(stage); });
  Ranges layers;
  for (const int layer : capture.layers) layers.add(layer);
  line.option("--layers", layers.text());
  line.option("--stages", fmt::format("{}", fmt::join(stages, ",")));
  line.option("--states-every", capture.states_every, Capture().states_every);
  line.option("--steps", capture.steps.text());
  line.option("--last", capture.last);
}

void write_part(CommandWriter& line, const PartChoice& part) {
  line.option("--steps", part.steps.text());
  line.option("--positions", part.positions.text());
  line.option("--layers", part.layers.text());
  line.option("--last", part.last);
  if (part.shares > 0) line.option("--part", fmt::format("{}/{}", part.share, part.shares));
}

}  // namespace

std::string shell_word(const std::string& word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-./:=+,@").find(static_cast<char>(c)) != std::string::npos;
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

Reproduction reproduction(const RunRequest& request, const Host& host) {
  const EngineChoice& engine = request.engine;
  CommandWriter line(host, "run");
  write_model(line, request.model);
  line.path("--engine", engine.name, EngineChoice().name);
  if (engine.precision) line.option("--precision", info(*engine.precision).name);
  write_scenario(line, request.scenario);
  line.option("--fault", engine.fault);
  for (const auto& [key, value] : engine.options) line.engine_option(key, value);
  write_allowances(line, request.allowances);
  line.option("--timeout", engine.timeout);
  line.option("--max-kl", request.max_kl);
  line.flag("--require-all", request.require_all);
  write_capture(line, request.capture);
  return std::move(line).finish(request.out);
}

Reproduction reproduction(const CheckRequest& request, const Host& host) {
  CommandWriter line(host, "check");
  write_model(line, request.model);
  write_allowances(line, request.allowances);
  line.option("--max-kl", request.max_kl);
  write_text(line, request.prompt);
  for (const std::filesystem::path& trace : request.traces) line.operand(trace);
  write_part(line, request.part);
  return std::move(line).finish(request.out);
}

Reproduction reproduction(const MergeRequest& request, const Host& host) {
  CommandWriter line(host, "merge");
  for (const std::filesystem::path& file : request.files) line.operand(file);
  return std::move(line).finish(request.out);
}

Reproduction reproduction(const DiffRequest& request, const Host& host) {
  CommandWriter line(host, "diff");
  if (request.model) write_model(line, *request.model);
  line.option("--atol", request.atol);
  line.option("--rtol", request.rtol);
  line.operand(request.a);
  line.operand(request.b);
  return std::move(line).finish(request.out);
}

}  // namespace firstdiff
