#include "harness/cli/arguments.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>

#include "core/error.h"
#include "core/suggest.h"
#include "harness/jobs/merge_state.h"
#include "harness/jobs/result_folder.h"

namespace firstdiff::cli {
namespace {

constexpr int kMostWords = 1 << 20;

// Some options are kept as text until CLI11 is done, so that its own complaints come first.
struct Typed : Arguments {
  std::string precision, which_scenario = "basic", waivers, mapping;
  std::vector<std::string> trace_paths;
  std::vector<std::string> engine_options;
  std::optional<std::string> token_list, stop_list, tokenizer, layers, stages, steps, positions, share;
  std::optional<int> last;
};

void add_reference(CLI::App& command, Typed& a) {
  command
      .add_option("--reference", a.model.reference,
                  "auto (the default), builtin, transformers or module:Factory")
      ->type_name("R");
  command.add_flag("--trust-remote-code", a.model.trust_remote_code,
                   "Run the Python code that the checkpoint brings");
}

void add_model(CLI::App& command, Typed& a) {
  command
      .add_option("--model", a.model.name,
                  "A Hugging Face folder or name, a GGUF file, or a preset such as tiny:qwen3_5")
      ->type_name("M");
  add_reference(command, a);
}

void add_engine(CLI::App& command, Typed& a) {
  std::string engines = "auto (the default), cuda, cuda-sim, reference, llama.cpp, ";
  for (const EngineListing& engine : a.host->engines) engines += engine.name + ", ";
  command.add_option("--engine", a.engine.name, engines + "or PLUGIN.so")->type_name("E");
  command.add_option("--precision", a.precision, "The engine's activations: bf16, f16 or f32")
      ->type_name("P");
  command.add_option("--engine-option", a.engine_options, "A setting for the engine; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  command.add_option("--fault", a.engine.fault, "Plant a fault; see `list faults`")
      ->type_name("NAME[:LAYER]");
  command.add_option("--timeout", a.engine.timeout, "The time that one step may take")->type_name("SECONDS");
}

// An unquoted list such as [1, 2, 3] comes as several words.
void add_list(CLI::App& command, const char* name, std::optional<std::string>& list, const char* about,
              const char* example) {
  const auto join = [&list](const std::vector<std::string>& words) {
    std::string& text = list.emplace();
    for (const std::string& word : words)
      text.append(text.empty() || text.ends_with(',') ? "" : ",").append(word);
  };
  command.add_option_function<std::vector<std::string>>(name, join, about)
      ->option_text(example)
      ->expected(1, kMostWords)
      ->allow_extra_args(false);  // or CLI11 would take [] for no word, and go on to the next option
}

void add_text(CLI::App& command, Typed& a, const char* about) {
  command.add_option("--prompt", a.scenario.prompt.text, about)->type_name("TEXT");
  command.add_flag("--chat", a.scenario.prompt.chat,
                   "Put that text into the model's chat template, as a user's message");
  command
      .add_option("--tokenizer", a.tokenizer,
                  "A tokenizer.json, or another model that has one; by default the model's")
      ->type_name("PATH");
}

void add_prompt(CLI::App& command, Typed& a, const char* decode) {
  add_list(command, "--tokens", a.token_list, "The prompt", "1,2,3");
  add_text(command, a, "The prompt, as text (needs Python)");
  command.add_option("--decode", a.scenario.prompt.decode, decode)->type_name("N");
}

void add_seed(CLI::App& command, Typed& a, const char* what) {
  const auto unsigned_number = [](const std::string& text) {
    return text.starts_with('-') ? "must not be negative" : "";
  };
  command.add_option("--seed", a.scenario.seed, what)->type_name("N")->check(unsigned_number);
}

void add_json(CLI::App& command, Typed& a) { command.add_flag("--json", a.json, "Print one JSON object"); }

void add_mapping(CLI::App& command, Typed& a) {
  command.add_option("--mapping", a.mapping, "The engine's own names and layouts")->type_name("FILE");
}

void add_allowances(CLI::App& command, Typed& a) {
  add_mapping(command, a);
  command
      .add_option("--convention", a.allowances.conventions,
                  "A formula that the engine changes on purpose; see `list conventions`")
      ->type_name("NAME")
      ->allow_extra_args(false);
  command.add_flag("--no-conventions", a.allowances.no_conventions,
                   "Ignore the conventions that the engine declares");
  command.add_option("--waivers", a.waivers, "Divergences to let pass, each with its reason")
      ->type_name("FILE");
}

void add_max_kl(CLI::App& command, Typed& a) {
  command.add_option("--max-kl", a.max_kl, "Also diverge if the logits' KL from the reference is over this")
      ->type_name("NATS");
}

void add_capture(CLI::App& command, Typed& a) {
  add_list(command, "--layers", a.layers, "Trace only these layers", "0,3-5");
  add_list(command, "--stages", a.stages, "Trace only these stages", "output,logits");
  command
      .add_option("--states-every", a.capture.states_every,
                  "Trace states at every Nth step and the last; 0 for never")
      ->type_name("N");
  add_list(command, "--steps", a.steps, "Trace only these steps, and the states that they start from",
           "5,9-");
  command.add_option("--last", a.last, "The same for the steps with the last N tokens of each sequence")
      ->type_name("N");
}

// Each takes one word, since the trace may follow it.
void add_part(CLI::App& command, Typed& a) {
  command.add_option("--steps", a.steps, "Judge only these steps")->type_name("5,9-");
  command.add_option("--positions", a.positions, "Judge only the tokens at these positions")
      ->type_name("4096-4200");
  command.add_option("--layers", a.layers, "Judge only these layers")->type_name("0,3-5");
  command.add_option("--last", a.last, "Judge only the last N tokens of each sequence")->type_name("N");
  command.add_option("--part", a.share, "Judge one of N shares, from 1 to N; see `merge`")->type_name("I/N");
}

CLI::App& add_pair_command(CLI::App& app, Typed& a, const char* name, const char* summary, const char* first,
                           const char* second) {
  CLI::App& command = *app.add_subcommand(name, summary);
  command.add_option("A", a.subject, first)->required()->type_name("PATH");
  command.add_option("B", a.other, second)->required()->type_name("PATH");
  add_json(command, a);
  return command;
}

void add_comparisons(CLI::App& app, Typed& a) {
  CLI::App& diff =
      add_pair_command(app, a, "diff", "Find the first tensor in which two traces differ",
                       "The baseline: a trace file or a dump folder", "The trace to compare with it");
  diff.add_option("--atol", a.atol, "Let elements differ by this much; by default they must be equal")
      ->type_name("X");
  diff.add_option("--rtol", a.rtol, "And by this share of A's value")->type_name("X");
  diff.add_option("--model", a.model.name,
                  "Checks a dump's names, puts its axes in order, and says which caches slide")
      ->type_name("M");
  add_reference(diff, a);
  diff.add_option("--out", a.out, "Keep the reports here")->type_name("DIR");

  add_pair_command(app, a, "weights", "Find the first weight or setting in which two checkpoints differ",
                   "A Hugging Face folder or a GGUF file", "Its conversion");
}

CLI::App& add_scenario_command(CLI::App& app, Typed& a, const char* name, const char* summary) {
  CLI::App& command = *app.add_subcommand(name, summary);
  add_model(command, a);
  add_engine(command, a);
  command
      .add_option("--scenario", a.which_scenario,
                  "basic by default, or a set: all, long or longest; see `list scenarios`")
      ->type_name("NAME|FILE|all");
  add_prompt(command, a, "Decode steps after the prompt");
  add_seed(command, a, "Draws the tokens that are not given");
  add_json(command, a);
  return command;
}

void add_commands(CLI::App& app, Typed& a) {
  CLI::App& run = add_scenario_command(app, a, "run", "Run an engine beside the reference, and judge it");
  run.add_option("--out", a.out, "Keep both traces and the reports here")->type_name("DIR");
  run.add_flag("--require-all", a.require_all, "A skipped scenario makes the run inconclusive");
  add_allowances(run, a);
  add_max_kl(run, a);
  add_capture(run, a);

  CLI::App& record = add_scenario_command(app, a, "record", "Run one engine and write its trace");
  record.add_option("--out", a.out, "The trace")->required()->type_name("FILE.h5");
  add_mapping(record, a);
  add_capture(record, a);

  CLI::App& check = *app.add_subcommand("check", "Judge a trace or a dump folder");
  add_model(check, a);
  check
      .add_option("trace", a.trace_paths,
                  "A trace file or a dump folder; for a parallel engine, one for each rank")
      ->required()
      ->type_name("PATH");
  check.add_option("--out", a.out, "Keep the reports here")->type_name("DIR");
  add_allowances(check, a);
  add_max_kl(check, a);
  add_text(check, a, "Also check that the trace starts with this text's tokens (needs Python)");
  add_part(check, a);
  add_json(check, a);

  CLI::App& merge = *app.add_subcommand("merge", "Make one report of those of a trace's parts");
  merge.add_option("report", a.trace_paths, "The --out of a part's check, or its report.json")
      ->required()
      ->type_name("PATH");
  merge.add_option("--out", a.out, "Keep the reports here")->type_name("DIR");
  add_json(merge, a);

  add_comparisons(app, a);
  app.add_subcommand("import", "Turn another tool's tensor dump into a dump folder (needs Python)")
      ->prefix_command()
      ->set_help_flag();

  CLI::App& shrink =
      add_scenario_command(app, a, "shrink", "Reduce a failing run to a minimal scenario file");
  add_allowances(shrink, a);
  shrink.add_option("--out", a.out, "A .json file, or a folder for shrunk.json; by default the current one")
      ->type_name("PATH");

  CLI::App& generate = *app.add_subcommand("generate", "Generate greedily with one engine");
  add_model(generate, a);
  add_engine(generate, a);
  add_prompt(generate, a, "Tokens to generate; 16 by default");
  add_list(generate, "--stop", a.stop_list, "Tokens that end the output", "1,2,3");
  add_json(generate, a);

  CLI::App& selftest = *app.add_subcommand("selftest", "Plant every catalogued fault and score the harness");
  add_engine(selftest, a);
  add_seed(selftest, a, "Draws the tokens");
  add_json(selftest, a);

  CLI::App& make = *app.add_subcommand("make-model", "Write a random checkpoint");
  make.add_option("preset", a.subject, "See `list models`; left out with --like");
  make.add_option("dir", a.out, "A new or empty folder");
  make.add_option("--like", a.model.name,
                  "Shrink this model instead: a Hugging Face folder or name, a config.json, or a model type")
      ->type_name("M");
  add_seed(make, a, "Draws the weights");

  CLI::App& list =
      *app.add_subcommand("list", "List engines, models, scenarios, faults, conventions or stages");
  list.add_option("what", a.subject,
                  "engines, models, scenarios, long-scenarios, faults, conventions or stages")
      ->required();
  list.add_option("--model", a.model.name, "For stages: list this model's tensors and their shapes")
      ->type_name("M");
  add_reference(list, a);
  list.add_option("--engine", a.engine.name, "For faults: list those of this plugin")->type_name("E");
  add_json(list, a);
}

// An unset variable in a script must not look like an option that was left out.
void refuse_empty_values(const CLI::App& command) {
  for (const char* name : {"--out", "--model", "--reference", "--precision", "--like", "--mapping", "--steps",
                           "--positions", "--layers", "--last", "--part", "--tokenizer"}) {
    const CLI::Option* option = command.get_option_no_throw(name);
    if (option && std::ranges::count(option->results(), "") > 0)
      throw InputError(std::string(name) + " is empty");
  }
}

// "1,2,3", "1 2 3" or "[1, 2, 3]"
TokenNumbers parse_tokens(const std::string& option, std::string text) {
  std::ranges::replace_if(
      text, [](char c) { return std::string_view(",;[](){}").find(c) != std::string::npos; }, ' ');
  std::istringstream words(text);
  TokenNumbers tokens;
  for (std::string word; words >> word;) {
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), tokens.emplace_back());
    if (error != std::errc() || end != word.data() + word.size())
      throw InputError(fmt::format("{}: '{}' is not a token number", option, word));
  }
  return tokens;
}

// With --like, the folder is the only word, so it has been taken for the preset.
void place_words_of_make_model(Typed& a) {
  if (!a.model.name.empty()) std::swap(a.subject, a.out);
  if (a.out.empty() || a.subject.empty() == a.model.name.empty())
    throw InputError("make-model takes PRESET DIR, or --like MODEL DIR; see firstdiff make-model --help");
}

void read_texts(Typed& a) {
  if (a.command == "make-model") place_words_of_make_model(a);
  const bool needs_model =
      std::set<std::string>{"run", "record", "check", "shrink", "generate"}.contains(a.command);
  if (needs_model && !a.has_model())
    throw InputError(fmt::format("--model is required; see firstdiff {} --help", a.command));
  if (!a.precision.empty()) a.engine.precision = parse_precision(a.precision);
  if (a.command == "check") {
    a.part = parse_part_choice(a.steps, a.positions, a.layers, a.last, a.share);
  } else {
    a.capture = parse_capture(a.layers, a.stages, a.capture.states_every, a.steps, a.last);
  }
  for (const std::string& option : a.engine_options) {
    const size_t equals = option.find('=');
    if (equals == std::string::npos)
      throw InputError(fmt::format("--engine-option {}: expected KEY=VALUE", option));
    a.engine.options[option.substr(0, equals)] = option.substr(equals + 1);
  }
  a.scenario.which = a.which_scenario;
  a.scenario.prompt.tokenizer = a.tokenizer;
  if (a.token_list) a.scenario.prompt.tokens = parse_tokens("--tokens", *a.token_list);
  if (a.stop_list) a.stop = parse_tokens("--stop", *a.stop_list);
  if (!a.waivers.empty()) a.allowances.waivers = std::filesystem::path(a.waivers);
  if (!a.mapping.empty()) a.allowances.mapping = std::filesystem::path(a.mapping);
  a.traces.assign(a.trace_paths.begin(), a.trace_paths.end());
}

[[noreturn]] void refuse_usage(const CLI::App& app, const CLI::ParseError& error, const char* first_word) {
  if (!app.get_subcommands().empty()) {
    throw InputError(std::string(error.what()) + "; see firstdiff " + app.get_subcommands()[0]->get_name() +
                     " --help");
  }
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
  const std::string near = first_word ? suggest(first_word, names) : "";
  throw InputError(
      (first_word ? "unknown command '" + std::string(first_word) + "'" : "a command is needed") +
      (near.empty() ? "; see firstdiff --help" : near));
}

// CLI11 has read every word by the time that it refuses one, though it may have stored none in Arguments.
void withdraw_after_refusal(const CLI::App& app) {
  for (const CLI::App* command : app.get_subcommands()) {
    const CLI::Option* out = command->get_option_no_throw("--out");
    const std::string& name = command->get_name();
    const bool keeps_reports = name == "run" || name == "check" || name == "diff" || name == "merge";
    if (!keeps_reports || out->count() != 1 || out->results()[0].empty()) continue;
    if (const CLI::Option* parts = command->get_option_no_throw("report");
        parts && is_among_parts(out->results()[0], {parts->results().begin(), parts->results().end()}))
      continue;
    withdraw_reports(out->results()[0]);
  }
}

}  // namespace

std::optional<Arguments> parse_arguments(int argc, const char* const* argv, const Host& host) {
  Typed a;
  a.host = &host;
  CLI::App app(
      "Runs an inference engine beside a float64 reference, and names the first tensor that is wrong.",
      "firstdiff");
  app.footer("Exit status: 0 pass, 1 diverged, 2 bad usage or input, 3 inconclusive.");
  app.set_version_flag("--version", "firstdiff " FIRSTDIFF_VERSION);
  // The Python package's command takes this one before it comes here.
  app.add_flag_callback(
      "--include-dir", [&] { throw InputError(host.python.needed_for("--include-dir")); },
      "Print the folder of the Python package's C headers");
  app.require_subcommand(1);
  add_commands(app, a);
  try {
    try {
      app.parse(argc, argv);
    } catch (const CLI::Success& success) {
      app.exit(success);
      return std::nullopt;
    } catch (const CLI::ParseError& error) {
      refuse_usage(app, error, argc > 1 ? argv[1] : nullptr);
    }
    a.command = app.get_subcommands()[0]->get_name();
    refuse_empty_values(*app.get_subcommands()[0]);
    read_texts(a);
  } catch (const InputError&) {
    withdraw_after_refusal(app);
    throw;
  }
  return static_cast<Arguments&&>(a);
}

}  // namespace firstdiff::cli
