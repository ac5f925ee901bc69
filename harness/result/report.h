// What firstdiff has to say about an engine. The other headers here say it, each in one format.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/schema.h"
#include "harness/result/measure.h"
#include "harness/result/part.h"

namespace firstdiff {

enum class Verdict { pass, diverged, inconclusive, skipped };

std::string_view name_of(Verdict verdict);
int exit_status(Verdict verdict);

struct Finding {
  int step = 0;
  int seq = 0;
  std::optional<TensorId> tensor;  // none for a control failure
  std::optional<double> score;
  Cause cause = Cause::unexplained;
  std::string message;
  std::vector<Cause> candidates;
  std::vector<std::string> sites;  // the operations that the cause fits equally well, if there are several
  std::string during;              // "decode, position 22"
  std::string mixer;               // of the layer
  std::string extent;              // which tokens, heads and channels
  std::optional<TensorId> last_sound;  // the tensor compared just before it in the same step
  std::vector<TensorId> untapped;      // on the way to it, so the bug may be in any of them
  std::vector<TensorId> next_taps;
  std::optional<int> moment;             // an index into ScenarioResult::moments
  std::string source;                    // the line of the model's PyTorch source
  std::vector<int> layers;               // all that have this same mistake, if there are several
  std::vector<int> ranks;                // of a parallel engine, those at fault
  std::string mapping;                   // JSON: the engine's own layout, under which the tensor passes
  std::string unseen;                    // rows before it that were not tapped, and may hold the bug
  std::string tapped_at, last_sound_at;  // where the engine's source taps it and `last_sound`: "run.c:212"
};

// One sequence after one event: a column of the map. Most steps have one; a batch or a generate has more.
struct Moment {
  int step = 0;
  int seq = 0;
  int position = 0;             // of the first token
  std::vector<int32_t> tokens;  // that it evaluated
  std::string during;           // "decode, position 22"
  std::optional<double> kl;     // the largest over its rows of logits
  std::optional<double> top1;   // the share of those rows whose top token agrees
};

// Over every row of logits in the trace.
struct Impact {
  double max_kl = 0;  // KL(reference ‖ engine) in nats; infinite if the engine's logits are not finite
  double top1_agreement = 1;
  std::optional<int> first_changed_step;  // where the top token first differs
  int worst_step = 0, worst_seq = 0;      // of max_kl
};

struct TensorFigure {
  TensorId tensor;
  double value = 0;
};

struct ScenarioResult {
  std::string name;
  Verdict verdict = Verdict::inconclusive;
  std::string reason;  // why it is inconclusive or skipped
  int steps = 0;
  int compared = 0;
  int diverged = 0;
  int tokens = 0;              // generated, and checked
  std::vector<Waived> waived;  // by waiver
  std::string unchecked;       // what the trace does not show of the model's end, though it may pass
  // By declared convention: how much it changes the last layer's output, as the worst token's relative L2.
  std::map<std::string, double> convention_effects;
  std::optional<Finding> first;
  std::optional<Impact> impact;
  std::optional<TensorFigure> worst;       // the highest score under the alarm
  std::map<TensorId, bool> tapped;         // true if in every step that evaluates tokens
  std::map<TensorId, double> sensitivity;  // the relative error that would have shown, at a typical step
  std::vector<Moment> moments;
  std::vector<Measured> tensors;     // every compared one, by moment and then in dataflow order
  std::vector<Finding> divergences;  // the earliest of each tensor name, in order, up to a cap
  std::vector<Detail> details;       // from a DetailKeeper
  std::string remark;                // on the reference
  bool required = true;              // if not, --require-all lets it be skipped
  std::optional<JudgedPart> part;    // unless the whole trace was judged at once
  std::string replay;                // if it diverged: its steps, as the text of a scenario file

  bool is_of_a_part() const { return part && !part->is_whole(); }
};

struct EngineFacts {
  std::string name, device;
  std::string kernels;    // gpu, emulated, cpu or unknown
  std::string precision;  // JSON
  std::string activations;
  std::string fault;
  std::vector<std::string> conventions;  // that the judge replayed
  int tensor_ranks = 1, pipeline_stages = 1;
};

struct Coverage {
  int tapped = 0, tensors = 0;
  std::vector<std::string> everywhere, partly,
      nowhere;  // stages, by the layers and steps in which they were tapped
};

struct Sensitivity {
  double typical = 0;
  TensorFigure worst;
};

// What `diff` compared the engine with. Its scores are in units of the bound.
struct Baseline {
  std::string path, other_path;  // A and B
  EngineFacts engine;            // of A
  double atol = 0, rtol = 0;
};

// Whether the engine's first tokens are the tokenizer's for the prompt.
struct TokenCheck {
  int tokens = 0;  // of the prompt, by the tokenizer
  std::optional<int> differs_at;
  std::string pieces;  // both sides there, as text, which is as private as the prompt
};

struct TokenVerdict {
  TokenCheck check;
  std::optional<Finding> finding;

  // A finding becomes the result's first, since the tokens come before anything that is computed from them.
  void apply_to(ScenarioResult& result) const;
};

using Versions = std::vector<std::pair<std::string, std::string>>;  // by the software's name

struct Report {
  std::string model, family, fingerprint;
  std::vector<TensorId> tensors;  // all that the model has, in dataflow order
  EngineFacts engine;
  std::vector<ScenarioResult> scenarios;
  bool require_all = false;
  std::vector<Waiver> waivers;
  std::string file;                           // where the JSON report was written, if it was
  std::vector<std::string> mixers;            // by layer
  std::string command;                        // that reproduces it
  std::string prompt;                         // if the tokens came from one
  std::optional<Baseline> baseline;           // only for `diff`
  std::map<Stage, StageKind> states;          // the kind of each stage that is not an activation
  std::vector<Convention> known_conventions;  // of the reference
  bool has_choices = false;                   // among experts
  std::string reference;                      // as --reference takes it; empty for `diff`
  std::string merge_state;                    // JSON: all that `merge` reads; only in the report of a part
  std::map<TensorId, std::string> formulas;   // if the reference has them: "mixer_residual + mlp_out"
  std::vector<TensorId> aliases;              // sorted: modules' paths that are only other names for stages
  std::string revision;                       // of a model from the Hugging Face Hub
  Versions versions;  // firstdiff's, then those of what ran the engine and the reference
  std::optional<TokenCheck> token_check;

  // These sum up the scenarios.
  Verdict verdict() const;
  std::string reason() const;
  const ScenarioResult* first_diverged() const;
  int compared() const { return total(&ScenarioResult::compared); }
  int total(int ScenarioResult::*count) const;
  Waived waived(size_t waiver) const;
  std::string unchecked() const;
  // Those that the judge replayed, each with its largest effect if that was measured.
  std::map<std::string, std::optional<double>> conventions() const;
  std::optional<Impact> impact() const;  // that of the first divergence, or the worst
  std::optional<TensorFigure> worst() const;
  Coverage coverage() const;
  std::optional<Sensitivity> sensitivity() const;
};

double median(std::vector<double> values);  // not empty

}  // namespace firstdiff
