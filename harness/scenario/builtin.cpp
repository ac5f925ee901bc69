#include "harness/scenario/builtin.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <iterator>

#include "core/error.h"
#include "core/suggest.h"
#include "harness/scenario/history.h"
#include "harness/scenario/recipe.h"

namespace firstdiff {
namespace {

using Context = Recipe::Context;

Tokens first(const Tokens& tokens, int count) { return {tokens.begin(), tokens.begin() + count}; }

void basic(Script& s, const Context& c) {
  const Tokens prompt = c.options.prompt.empty() ? s.tokens(22) : c.options.prompt;
  const int size = static_cast<int>(prompt.size());
  const int cut =
      size < 4 ? size : size - std::max(2, size / 4);  // a piece of one token would be a decode step
  s.add(Op::eval(0, first(prompt, cut)));
  if (cut < size) s.add(Op::eval(0, {prompt.begin() + cut, prompt.end()}));
  s.decode(0, c.options.decode.value_or(4));
}

void split_prefill(Script& s, const Context&) {
  for (const int count : {1, 2, 1, 2, 7, 2, 1, 66, 2, 1}) s.eval(0, count);
}

void ragged_batch(Script& s, const Context&) {
  s.batch({{0, 9}, {1, 2}, {2, 14}}).batch({{0, 1}, {1, 1}, {2, 1}}).batch({{2, 5}, {0, 3}});
  s.batch({{1, 1}, {2, 1}}).batch({{3, 6}, {0, 1}, {1, 4}}).decode(2, 1);
}

// The shortest piece does not fill a conv window. The longest has no pads.
void padded_batch(Script& s, Padding::Side side) {
  s.batch({{0, 6}, {1, 11}, {2, 2}}, {side, 11});
  for (int step = 0; step < 3; ++step) s.batch({{0, 1}, {1, 1}, {2, 1}});
}

// The first pieces are equal, so all the pads meet a state.
void padded_second_piece(Script& s, Padding::Side side) {
  s.batch({{0, 7}, {1, 7}}, {side, 7}).batch({{0, 3}, {1, 8}}, {side, 8});
  for (int step = 0; step < 2; ++step) s.batch({{0, 1}, {1, 1}});
}

void speculate(Script& s, const Context&) {
  s.eval(0, 10);
  for (int rejected = 1; rejected <= 4; ++rejected) s.eval(0, 4).rollback(0, rejected).decode(0, 1);
}

void rollback(Script& s, const Context&) {
  constexpr int kLength = 8;
  s.eval(0, 3).eval(0, kLength - 3);
  for (int count = 1; count <= kLength; ++count) {
    s.rollback(0, count).decode(0, 1);
    if (count > 1) s.eval(0, count - 1);
  }
}

void generate_shorter_prompt(Script& s, const Context&) {
  const Tokens prompt = s.tokens(9);
  s.generate(0, prompt, 3).generate(0, first(prompt, 8), 3);
}

void generate_two_checkpoints(Script& s, const Context&) {
  const Tokens prompt = s.tokens(9);
  Tokens other = prompt;
  other[2] = other[2] == 0 ? 1 : 0;
  s.generate(0, first(prompt, 5), 2)
      .generate(0, prompt, 2)
      .generate(0, first(prompt, 8), 3)
      .generate(0, other, 2);
}

void generate_same_prompt(Script& s, const Context&) {
  const Tokens prompt = s.tokens(9);
  s.generate(0, prompt, 3).generate(0, prompt, 3);
}

// An engine may have cached all of an output, or all but its last token. The second prompt equals the one,
// and the third the other. The fourth goes on as a chat does.
void generate_own_output(Script& s, const Context&) {
  s.generate(0, s.tokens(7), 2);
  for (const int length : {9, 10, 15}) {
    s.generate(0, s.tokens(length), 2);
    s.scenario.steps.back().source = 1;  // "follows"
  }
}

void generate_stop_token(Script& s, const Context& c) {
  const Tokens prompt = s.tokens(7);
  s.generate(0, prompt, 6, c.options.greedy ? Tokens{c.options.greedy(prompt, 3).back()} : s.tokens(1));
}

// A paged cache reuses only whole blocks, of 16 to 128 tokens.
void generate_long_prefix(Script& s, const Context&) {
  const Tokens prompt = s.tokens(133);
  Tokens other = prompt;
  other[130] = other[130] == 0 ? 1 : 0;
  s.generate(0, prompt, 2).generate(0, other, 2).generate(0, first(prompt, 33), 2);
}

void repeated(Script& s, Scenario::Repeat how) {
  s.eval(0, 33).eval(0, 3).decode(0, 3).scenario.repeat = how;
}

void random_steps(Script& s, const Context& c) {
  constexpr int kSequences = 3, kSteps = 14;
  History history(c.vocab);
  int snapshots = 0;
  const auto piece = [&] { return s.below(2) == 0 ? 1 : 2 + s.below(s.below(8) == 0 ? 70 : 10); };
  for (int step = 0; step < kSteps; ++step) {
    const int seq = s.below(kSequences), other = (seq + 1 + s.below(kSequences - 1)) % kSequences;
    const int length = history.length(history.head(seq));
    const int roll = step == kSteps - 1 ? 0 : s.below(12);
    if (roll == 5 || roll == 6) {
      s.batch({{seq, piece()}, {other, piece()}});
    } else if (roll == 7 && length > 0) {
      s.reset(seq);
    } else if (roll == 8 && length > 0) {
      s.fork(other, seq);
    } else if (roll == 9 && length > 0) {
      s.save(seq, snapshots++);
    } else if (roll == 10 && snapshots > 0) {
      s.restore(seq, s.below(snapshots));
    } else if (roll == 11 && length > 0) {
      s.rollback(seq, 1 + s.below(std::min(length, 6)));
    } else {
      s.eval(seq, piece());
    }
    history.add({step, s.scenario.steps.back()});
  }
}

std::vector<Recipe> recipes() {
  std::vector<Recipe> all{{{"basic", "two prefill calls, then decode steps"}, basic}};
  for (const int length : {1, 2, 3, 63, 64, 65, 129}) {
    all.push_back(
        {{fmt::format("prompt-{}", length), fmt::format("a {}-token prompt, then 3 decode steps", length)},
         [length](Script& s, const Context&) { s.eval(0, length).decode(0, 3); }});
  }
  const std::vector<Recipe> rest{
      {{"long-decode", "a short prompt, then 72 decode steps"},
       [](Script& s, const Context& c) { s.eval(0, 5).decode(0, c.options.decode.value_or(72)); }},
      {{"split-prefill", "a prompt in pieces of 1, 2, 7 and 66 tokens"}, split_prefill},
      {{"slot-reuse", "three users of one slot, with a reset between them"},
       [](Script& s, const Context&) {
         s.eval(0, 20).decode(0, 1).reset(0).eval(0, 2).decode(0, 2).reset(0).decode(0, 2);
       }},
      {{"interleaved", "two sequences that take turns"},
       [](Script& s, const Context&) {
         s.eval(0, 11).eval(1, 6).decode(0, 1).decode(1, 1).decode(0, 1).eval(1, 3).decode(0, 1).decode(1, 1);
       }},
      {{"ragged-batch", "batches of uneven pieces, beside idle sequences"}, ragged_batch},
      {{"pad-left-alone", "a batch of one with pads on its left, then decode steps"},
       [](Script& s, const Context&) {
         s.batch({{0, 5}}, {Padding::left, 8}).decode(0, 2);
       }},
      {{"pad-left", "uneven prompts padded on the left, then decode steps"},
       [](Script& s, const Context&) { padded_batch(s, Padding::left); }},
      {{"pad-right", "uneven prompts padded on the right, then decode steps"},
       [](Script& s, const Context&) { padded_batch(s, Padding::right); }},
      {{"pad-left-second", "uneven second pieces, with pads between a state and its tokens"},
       [](Script& s, const Context&) { padded_second_piece(s, Padding::left); }},
      {{"pad-right-second", "uneven second pieces on top of a state, padded on the right"},
       [](Script& s, const Context&) { padded_second_piece(s, Padding::right); }},
      {{"fork", "copies into a new slot and a used one, which then go their own ways"},
       [](Script& s, const Context&) {
         s.eval(0, 10).fork(1, 0).decode(1, 2).decode(0, 1).eval(1, 3).fork(0, 1).decode(0, 1).decode(1, 1);
       }},
      {{"save-restore", "save, advance, restore, advance, restore again"},
       [](Script& s, const Context&) {
         s.eval(0, 10).save(0, 0).decode(0, 2).restore(0, 0).eval(0, 3).restore(0, 0).decode(0, 2);
       }},
      {{"speculate", "verify 4 tokens, then take back 1, 2, 3 and all 4"}, speculate},
      {{"rollback", "roll back 8 tokens by every count, up to all of them"}, rollback},
      {{"generate-shorter-prompt", "generate from 9 tokens, then from the first 8 of them"},
       generate_shorter_prompt},
      {{"generate-two-checkpoints", "prompts that hit, outrun and miss earlier checkpoints"},
       generate_two_checkpoints},
      {{"generate-same-prompt", "generate from one prompt twice"}, generate_same_prompt},
      {{"generate-own-output", "prompts that equal an earlier prompt plus its output"}, generate_own_output},
      {{"generate-stop-token", "generate until a stop token"}, generate_stop_token},
      {{"generate-long-prefix", "prompts that share whole blocks of a paged cache"}, generate_long_prefix},
      {{"repeat", "run twice: every tensor must have the same bits"},
       [](Script& s, const Context&) { repeated(s, Scenario::Repeat::bitwise); }},
      {{"taps-off", "run again with taps off: the logits must have the same bits"},
       [](Script& s, const Context&) { repeated(s, Scenario::Repeat::taps_off); }},
      {{"random", "14 steps on 3 sequences, drawn from --seed"}, random_steps},
  };
  all.insert(all.end(), rest.begin(), rest.end());
  std::ranges::move(long_recipes(), std::back_inserter(all));
  return all;
}

constexpr auto kSets = std::to_array<std::string_view>({"all", "long", "longest"});

bool is_in(const Recipe& recipe, std::string_view set) {
  return recipe.set == set || (recipe.set == "long" && set == "longest");
}

// Why a set leaves out a scenario that would run if it were named. Empty if it does not.
std::string too_long(const Scenario& scenario, const std::string& set, const Context& c) {
  constexpr int kMostInLong = 5000;  // tokens in a sequence; a window of 4,096 fits
  if (set == "all") return {};
  const int length = needs_of(scenario, c.vocab).context - 1, most = c.options.lengths.max_context;
  if (most > 0 && length + kSparePositions > most) {
    return fmt::format("its {} tokens do not fit the model's context of {}; name it to run it anyway", length,
                       most);
  }
  if (set == "longest" || length <= kMostInLong) return {};
  return fmt::format("it has {} tokens on this model; name it, or use the set longest", length);
}

}  // namespace

bool is_scenario_set(std::string_view name) { return std::ranges::count(kSets, name) > 0; }

std::vector<BuiltinScenario> builtin_scenarios(const std::string& set) {
  if (!is_scenario_set(set))
    throw InputError(set, fmt::format("no such set of scenarios; there are {}", fmt::join(kSets, ", ")));
  std::vector<BuiltinScenario> members;
  for (const Recipe& recipe : recipes()) {
    if (is_in(recipe, set)) members.push_back(recipe.about);
  }
  return members;
}

void require_options_apply(const std::string& choice, const ScenarioOptions& options) {
  const bool with_basic = choice == "basic" || choice == "all";
  if (!options.prompt.empty() && !with_basic) throw InputError("--tokens applies only to the scenario basic");
  if (options.decode && !with_basic && choice != "long-decode") {
    throw InputError("--decode applies only to the scenarios basic and long-decode");
  }
}

std::vector<Scenario> select_scenarios(const std::string& choice, int vocab, const ScenarioOptions& options) {
  require_options_apply(choice, options);
  std::vector<Scenario> chosen;
  std::vector<std::string> names(kSets.begin(), kSets.end());
  const Context context{vocab, options};
  for (const Recipe& recipe : recipes()) {
    names.push_back(recipe.about.name);
    if (!is_in(recipe, choice) && choice != recipe.about.name) continue;
    Script script(vocab, options.seed);
    script.scenario.name = recipe.about.name;
    recipe.write(script, context);
    if (is_scenario_set(choice) && script.scenario.left_out.empty())
      script.scenario.left_out = too_long(script.scenario, choice, context);
    chosen.push_back(std::move(script.scenario));
  }
  if (!chosen.empty()) return chosen;
  if (std::filesystem::exists(choice)) return {read_scenario(choice, vocab)};
  throw InputError(choice, "no such scenario or file" + suggest(choice, names));
}

}  // namespace firstdiff
