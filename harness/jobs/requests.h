// The jobs that users can ask for. The command line and Python each fill in a request, and show the result.
//
// A job checks its request, and throws InputError for a wrong value. Messages call a value by its option,
// such as --max-kl, whichever front end it came from. Nothing is printed.
#pragma once

#include <variant>

#include "harness/compare/weights.h"
#include "harness/jobs/model_source.h"
#include "harness/jobs/part_choice.h"
#include "harness/jobs/record.h"

namespace firstdiff {

// Token numbers that have not been checked against a vocabulary yet.
using TokenNumbers = std::vector<int64_t>;

struct Prompt {
  std::optional<TokenNumbers> tokens;
  std::optional<std::string> text;  // for a host that can encode it; beside `tokens`, it is to check them
  std::optional<std::filesystem::path> tokenizer;  // by default the model's
  std::optional<int> decode;                       // the number of steps after the prompt
  bool chat = false;  // the text is a user's message, for the model's chat template
};

struct TokenizerFile {
  std::filesystem::path path;  // a folder, a tokenizer.json or a GGUF file
  std::string name;            // as the user gave it
};

// What the program that runs a job brings to it. Every member but `home` may be empty.
struct Host {
  std::filesystem::path home;         // holds the worker and our own plugins
  std::string program = "firstdiff";  // as it was called
  std::string call;                   // what reproduces the job, where that is not a command line

  // The host's own engines. `find_engine` makes one in this process, and `find_worker` gives the command of a
  // worker that holds one. Both return nothing for any other name.
  std::vector<EngineListing> engines;
  std::function<EngineMaker(const std::string& name)> find_engine;
  std::function<std::vector<std::string>(const std::string& name)> find_worker;

  std::string commit;                  // that firstdiff was built from, if that is known
  std::function<Versions()> versions;  // of what runs the engine and the reference, once both are chosen

  // The tokens are an engine's, or none. A template that writes the date takes theirs.
  std::function<Tokens(const TokenizerFile&, const Prompt&, const Tokens&)> encode;
  std::function<std::string(const TokenizerFile&, const Tokens&)> decode;
  // Why an engine's tokens differ from the prompt's at a position, and then both sides there as text.
  std::function<std::pair<std::string, std::string>(const TokenizerFile&, const Prompt&, const Tokens&, int)>
      explain_tokens;

  // Writes a tiny checkpoint of a model's architecture into a new or empty folder.
  std::function<void(const std::string& model, const std::filesystem::path& folder, uint64_t seed)>
      make_model_like;

  Python python;

  Progress progress;
  Progress note;  // gets lines that are meant to stay, such as the size of the traces
};

// The parts that requests share.

struct EngineChoice {
  std::string name = "auto";
  std::optional<DType> precision;              // bf16 if there is none
  std::map<std::string, std::string> options;  // for the engine itself
  std::string fault;                           // NAME or NAME:LAYER
  std::optional<double> timeout;               // of one step, in seconds
};

struct ScenarioChoice {
  std::variant<std::string, Scenario> which = "basic";  // a text is a built-in name, `all` or a file
  Prompt prompt;
  uint64_t seed = 0;
};

// The engine's own names and layouts, as a file or as JSON. Its keys replace those of a dump's mapping.json.
using MappingChoice = std::variant<std::monostate, std::filesystem::path, std::string>;

// What the engine may do differently from the reference.
struct Allowances {
  std::vector<std::string> conventions;
  bool no_conventions = false;  // ignore those that the engine declares
  std::variant<std::vector<Waiver>, std::filesystem::path> waivers;
  MappingChoice mapping;
};

// From any usual spelling of bf16, f16 or f32.
DType parse_precision(const std::string& text);

// For the commands that start an engine outside these jobs.
EngineOptions engine_options(const EngineChoice& engine, const Host& host);

// These four judge, and keep their reports in `out` unless that is empty. If one throws, it leaves no
// earlier report there.

struct RunRequest {
  ModelChoice model;
  EngineChoice engine;
  ScenarioChoice scenario;
  Allowances allowances;
  Capture capture;
  std::optional<double> max_kl;
  bool require_all = false;  // a skipped scenario makes the run inconclusive
  std::filesystem::path out;
};
Report run_job(const RunRequest& request, const Host& host);

struct CheckRequest {
  ModelChoice model;
  std::vector<std::filesystem::path> traces;  // a trace file or a dump folder, or one for each rank
  Allowances allowances;
  std::optional<double> max_kl;
  std::filesystem::path out;
  PartChoice part;
  Prompt prompt;  // its text, if the trace's tokens are to be checked
};
Report check_job(const CheckRequest& request, const Host& host);

// Makes one report of those of a trace's parts.
struct MergeRequest {
  std::vector<std::filesystem::path> files;  // each a result's folder or its report.json
  std::vector<std::string> texts;            // of more such files
  std::filesystem::path out;
};
Report merge_job(const MergeRequest& request, const Host& host);

struct DiffRequest {
  std::filesystem::path a, b;  // the baseline, and the trace to compare with it
  double atol = 0, rtol = 0;
  std::optional<ModelChoice> model;
  std::filesystem::path out;
};
Report diff_job(const DiffRequest& request, const Host& host);

// Compares two checkpoints, which the built-in loader must know.
struct WeightsRequest {
  std::string a, b;
};
WeightsReport weights_job(const WeightsRequest& request, const Host& host);

struct RecordRequest {
  ModelChoice model;
  EngineChoice engine;
  ScenarioChoice scenario;
  Capture capture;
  std::filesystem::path out;  // the trace's file
  MappingChoice mapping;
};
Recorded record_job(const RecordRequest& request, const Host& host);

struct GenerateRequest {
  ModelChoice model;
  EngineChoice engine;
  Prompt prompt;
  std::optional<TokenNumbers> stop;
};
struct Generated {
  Recorded recorded;
  Tokens tokens;
  std::optional<std::string> text;  // if the prompt has a text or a tokenizer
};
Generated generate_job(const GenerateRequest& request, const Host& host);

// Shrinks the first scenario that diverges.
struct ShrinkRequest {
  ModelChoice model;
  EngineChoice engine;
  ScenarioChoice scenario;
  Allowances allowances;
  std::string name = "shrunk";  // of the result
};
struct Shrunk {
  Report report;  // of `small`; or, if nothing diverged, of every scenario
  std::optional<Scenario> small;
  Scenario original;
  EngineChoice engine;  // with `auto` and the precision settled
};
Shrunk shrink_job(const ShrinkRequest& request, const Host& host);

}  // namespace firstdiff
