#include "harness/jobs/shrink.h"

#include <algorithm>
#include <climits>
#include <fstream>

#include "core/error.h"

namespace firstdiff {
namespace {

class Shrinker {
 public:
  Shrinker(Scenario scenario, const Finding& failure, int vocab, const Attempt& attempt)
      : best_(std::move(scenario)), failure_(failure), vocab_(vocab), attempt_(attempt) {
    best_.steps.resize(failure.step + 1);
  }

  Scenario run() && {
    if (best_.repeat != Scenario::Repeat::none)
      consider([](Scenario& s) { s.repeat = Scenario::Repeat::none; });
    for (int before = -1; before != accepted_;) {
      before = accepted_;
      drop_steps();
      for (size_t step = 0; step < best_.steps.size(); ++step) shrink_step(step);
      shorten_all_prompts();
      join_evals();
      renumber();
    }
    return std::move(best_);
  }

 private:
  template <class Change>
  bool consider(Change change) {
    Scenario smaller = best_;
    change(smaller);
    if (!tried_.insert(to_json_text(smaller)).second) return false;
    try {
      needs_of(smaller, vocab_);
    } catch (const InputError&) {
      return false;  // such as a restore whose save has gone
    }
    const std::optional<Finding> found = attempt_(smaller);
    if (!found || found->tensor != failure_.tensor || found->cause != failure_.cause) return false;
    smaller.steps.resize(found->step + 1);
    best_ = std::move(smaller);
    ++accepted_;
    return true;
  }

  void drop_steps() {
    for (ptrdiff_t run = std::ssize(best_.steps) / 2; run > 0; run /= 2) {
      for (ptrdiff_t first = 0; first + run <= std::ssize(best_.steps);) {
        if (!consider(
                [&](Scenario& s) { s.steps.erase(s.steps.begin() + first, s.steps.begin() + first + run); }))
          first += run;
      }
    }
  }

  // Brings a number down toward 1: first all the way, then by ever smaller amounts.
  template <class Set>
  void lower(size_t step, int value, Set set) {
    for (int cut = value - 1; cut > 0 && step < best_.steps.size();) {
      if (cut < value && consider([&](Scenario& s) { set(s.steps[step], value - cut); })) {
        value -= cut;
      } else {
        cut /= 2;
      }
    }
  }

  void shrink_step(size_t step) {
    const auto op = [&]() -> const Op* { return step < best_.steps.size() ? &best_.steps[step] : nullptr; };
    for (size_t piece = op()->pieces.size(); piece-- > 0 && op();) {
      const bool dropped = op()->pieces.size() > 1 && consider([&](Scenario& s) {
                             Op& batch = s.steps[step];
                             batch.pieces.erase(batch.pieces.begin() + static_cast<ptrdiff_t>(piece));
                             batch.seq = batch.pieces[0].seq;
                           });
      if (!dropped)
        lower(step, static_cast<int>(op()->pieces[piece].tokens.size()),
              [&](Op& o, int size) { o.pieces[piece].tokens.resize(size); });
    }
    if (op()) lower(step, op()->count, [](Op& o, int count) { o.count = count; });
    if (op() && op()->padding.side != Padding::none &&
        !consider([&](Scenario& s) { s.steps[step].padding = {}; }))
      lower(step, op()->padding.width, [](Op& o, int width) { o.padding.width = width; });
    if (op() && !op()->stop.empty()) consider([&](Scenario& s) { s.steps[step].stop.clear(); });
  }

  // Prompts that share a prefix fail only together, so they lose their first token together.
  void shorten_all_prompts() {
    const auto shorten = [](Scenario& s) {
      for (Op& op : s.steps) {
        if (op.kind == OpKind::generate) op.pieces[0].tokens.erase(op.pieces[0].tokens.begin());
      }
    };
    while (std::ranges::count(best_.steps, OpKind::generate, &Op::kind) > 1 && consider(shorten)) continue;
  }

  void join_evals() {
    for (size_t step = 0; step + 1 < best_.steps.size();) {
      const Op &a = best_.steps[step], &b = best_.steps[step + 1];
      const bool joinable = a.kind == OpKind::eval && b.kind == OpKind::eval && a.pieces.size() == 1 &&
                            b.pieces.size() == 1 && a.seq == b.seq;
      const bool joined = joinable && consider([&](Scenario& s) {
                            Tokens& tokens = s.steps[step].pieces[0].tokens;
                            tokens.insert(tokens.end(), b.pieces[0].tokens.begin(), b.pieces[0].tokens.end());
                            s.steps.erase(s.steps.begin() + static_cast<ptrdiff_t>(step) + 1);
                          });
      if (!joined) ++step;
    }
  }

  // Gives a sequence a lower number, which merges the two if that is in use.
  void renumber() {
    for (int from = needs_of(best_, vocab_).sequences - 1; from > 0; --from) {
      for (int to = 0; to < from; ++to) {
        const auto move = [&](Scenario& s) {
          for (Op& op : s.steps) {
            if (op.seq == from) op.seq = to;
            if (op.kind == OpKind::fork && op.source == from) op.source = to;
            for (Piece& piece : op.pieces) piece.seq = piece.seq == from ? to : piece.seq;
          }
        };
        Scenario moved = best_;
        move(moved);
        if (moved.steps == best_.steps || consider(move)) break;
      }
    }
  }

  Scenario best_;
  const Finding& failure_;
  int vocab_;
  const Attempt& attempt_;
  std::set<std::string> tried_;
  int accepted_ = 0;
};

}  // namespace

Scenario shrink(Scenario scenario, const Finding& failure, int vocab, const Attempt& attempt) {
  return Shrinker(std::move(scenario), failure, vocab, attempt).run();
}

int token_count(const Scenario& scenario) {
  size_t count = 0;
  for (const Op& op : scenario.steps) {
    for (const Piece& piece : op.pieces) count += piece.tokens.size();
  }
  return static_cast<int>(count);
}

bool is_shrunk_file(const std::filesystem::path& file) {
  try {
    const std::string spelt = to_json_text(read_scenario(file, INT_MAX));
    std::ifstream in(file, std::ios::binary);
    return std::equal(spelt.begin(), spelt.end(), std::istreambuf_iterator<char>(in), {});
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace firstdiff
