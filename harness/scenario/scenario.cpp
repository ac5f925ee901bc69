#include "harness/scenario/scenario.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/json.h"
#include "core/text.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

uint32_t capability_for(const Op& op) {
  switch (op.kind) {
    case OpKind::eval:
      if (op.padding.side != Padding::none)
        return op.padding.side == Padding::left ? FD_CAN_PAD_LEFT : FD_CAN_PAD_RIGHT;
      return op.pieces.size() > 1 ? FD_CAN_BATCH : 0;
    case OpKind::reset:
      return FD_CAN_RESET;
    case OpKind::fork:
      return FD_CAN_FORK;
    case OpKind::save:
    case OpKind::restore:
      return FD_CAN_SNAPSHOT;
    case OpKind::rollback:
      return FD_CAN_ROLLBACK;
    case OpKind::generate:
      return FD_CAN_GENERATE;
  }
  return 0;
}

// Each token that generate makes is a forward pass, and counts as a step. Pads count as tokens.
void check_length(const Scenario& scenario) {
  int64_t steps = 0, tokens = 0;
  for (const Op& op : scenario.steps) {
    steps += op.kind == OpKind::generate ? op.count : 1;
    for (const Piece& piece : op.pieces)
      tokens += std::max<int64_t>(std::ssize(piece.tokens), op.padding.width);
  }
  if (steps > limits::kSteps)
    throw InputError(
        fmt::format("{} steps and generated tokens are over the limit of {}", steps, limits::kSteps));
  if (tokens > limits::kTokens)
    throw InputError(fmt::format("{} tokens are over the limit of {}", tokens, limits::kTokens));
}

// Plays the scenario with every generate step as long, or as short, as it may turn out.
void play(const Scenario& scenario, int vocab, bool longest, Needs& needs) {
  History history(vocab);
  int pads = 0;  // the most that one sequence can have been given; an engine may keep them in its cache
  for (int step = 0; step < std::ssize(scenario.steps); ++step) {
    Event event{step, scenario.steps[step]};
    const Op& op = event.op;
    try {
      if (op.kind == OpKind::generate) event.generated.resize(longest || op.stop.empty() ? op.count : 1);
      history.add(event);
    } catch (const InputError& error) {
      throw InputError(fmt::format("step {}: {}", step, error.what()));
    }
    needs.capabilities |= capability_for(op);
    int most = 0;
    for (const Piece& piece : op.pieces)
      most = std::max(most, op.padding.width - static_cast<int>(piece.tokens.size()));
    pads += most;
    if (op.kind == OpKind::rollback) needs.rollback = std::max(needs.rollback, op.count);
    needs.sequences = std::max(needs.sequences, op.seq + 1);
  }
  for (const Node& node : history.nodes()) {
    needs.sequences = std::max(needs.sequences, node.seq + 1);
    // generate may evaluate its last token.
    needs.context = std::max(needs.context, node.length() + pads + 1);
  }
}

}  // namespace

Needs needs_of(const Scenario& scenario, int vocab) {
  if (!scenario.left_out.empty()) return {.left_out = scenario.left_out};
  if (scenario.steps.empty()) throw InputError("there are no steps");
  check_length(scenario);
  Needs needs;
  for (const bool longest : {false, true}) play(scenario, vocab, longest, needs);
  if (needs.sequences > 1) needs.capabilities |= FD_CAN_SEQUENCES;
  return needs;
}

bool has_padding(const Scenario& scenario) {
  return std::ranges::any_of(scenario.steps, [](const Op& op) { return op.padding.side != Padding::none; });
}

std::string unmet(const Needs& needs, const EngineInfo& engine) {
  constexpr std::pair<uint32_t, const char*> kNames[]{{FD_CAN_SEQUENCES, "several sequences"},
                                                      {FD_CAN_BATCH, "batches"},
                                                      {FD_CAN_RESET, "reset"},
                                                      {FD_CAN_FORK, "fork"},
                                                      {FD_CAN_SNAPSHOT, "save and restore"},
                                                      {FD_CAN_ROLLBACK, "rollback"},
                                                      {FD_CAN_GENERATE, "generate"},
                                                      {FD_CAN_PAD_LEFT, "padding on the left"},
                                                      {FD_CAN_PAD_RIGHT, "padding on the right"}};
  if (!needs.left_out.empty()) return needs.left_out;
  std::vector<std::string> lacking;
  for (const auto& [flag, name] : kNames) {
    if ((needs.capabilities & ~engine.capabilities & flag) != 0) lacking.emplace_back(name);
  }
  if (!lacking.empty()) return fmt::format("the engine does not support {}", fmt::join(lacking, ", "));
  if (engine.max_rollback >= 0 && needs.rollback > engine.max_rollback) {
    return fmt::format("the engine rolls back at most {}, not {}", counted(engine.max_rollback, "token"),
                       needs.rollback);
  }
  return {};
}

void require_possible(const Scenario& scenario, int vocab, const std::string& origin) {
  try {
    needs_of(scenario, vocab);
  } catch (const InputError& error) {
    throw InputError(origin, error.what());
  }
}

Scenario parse_scenario(const nlohmann::json& json, const std::filesystem::path& path) {
  require_keys(json, {"steps", "repeat"}, path);
  Scenario scenario{path.stem()};
  for (const auto& step : steps_at(json, path)) {
    scenario.steps.push_back(
        op_from_json(step, fmt::format("{}: step {}", path.string(), scenario.steps.size())));
  }
  if (json.contains("repeat")) {
    const std::string repeat = text_at(json, "repeat", path);
    if (repeat != "bitwise" && repeat != "taps-off")
      throw InputError(path, R"("repeat" must be "bitwise" or "taps-off")");
    scenario.repeat = repeat == "bitwise" ? Scenario::Repeat::bitwise : Scenario::Repeat::taps_off;
  }
  return scenario;
}

Scenario read_scenario(const std::filesystem::path& path, int vocab) {
  Scenario scenario = parse_scenario(read_json_file(path), path);
  require_possible(scenario, vocab, path);
  return scenario;
}

std::string to_json_text(const Scenario& scenario) {
  std::vector<std::string> lines;
  lines.reserve(scenario.steps.size());
  for (const Op& op : scenario.steps) lines.push_back(op_to_json(op).dump());
  std::string repeat;
  if (scenario.repeat != Scenario::Repeat::none) {
    repeat = fmt::format(R"("repeat": "{}", )",
                         scenario.repeat == Scenario::Repeat::bitwise ? "bitwise" : "taps-off");
  }
  return fmt::format("{{{}\"steps\": [\n  {}\n]}}\n", repeat, fmt::join(lines, ",\n  "));
}

}  // namespace firstdiff
