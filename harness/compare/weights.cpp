#include "harness/compare/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/interrupt.h"
#include "harness/compare/weight_mistake.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

constexpr double kSettingRoundoff = 0x1p-23;  // GGUF keeps real numbers as f32

// Visits each item of A with B's of the same name, if any, and then those that only B has.
template <class Item, class Visit>
void pair_by_name(const std::vector<Item>& a, const std::vector<Item>& b, Visit visit) {
  std::map<std::string_view, const Item*> others;
  for (const Item& item : b) others[item.name] = &item;
  for (const Item& item : a) {
    const auto twin = others.extract(item.name);
    visit(&item, twin ? twin.mapped() : nullptr);
  }
  for (const Item& item : b) {
    if (others.contains(item.name)) visit(nullptr, &item);
  }
}

// The names of the layers' weights.
std::set<std::string_view> layer_weights(const Inventory& inventory) {
  std::set<std::string_view> names;
  for (const Weight& weight : inventory.weights) {
    if (weight.layer != kNoLayer) names.insert(weight.name);
  }
  return names;
}

bool is_quantised_weight(const Weight& weight) { return weight.stored && weight.matrix.quantisation(); }

Inventory inventory_of(const Model& model) {
  Inventory inventory = read_inventory(model.path);
  mark_transposed_quantised(inventory);
  return inventory;
}

class WeightChecker {
 public:
  WeightChecker(const Inventory& a, const Inventory& b, WeightsReport& report)
      : of_a_(a), of_b_(b), report_(report) {}

  void run(const std::function<void(const std::string&)>& progress) {
    const Model &first = of_a_.model, &second = of_b_.model;
    // One architecture of GGUF serves several families, so across formats the names alone prove nothing.
    if (of_a_.format == of_b_.format || layer_weights(of_a_) != layer_weights(of_b_))
      setting("family", kNoLayer, first.family, second.family, first.family == second.family);
    setting("layers", kNoLayer, first.layers.size(), second.layers.size(),
            first.layers.size() == second.layers.size());
    pair_by_name(of_a_.settings, of_b_.settings, [&](const Setting* a, const Setting* b) {
      const auto text = [](const Setting* s) { return s ? fmt::format("{:.8g}", s->value) : "absent"; };
      setting((a ? a : b)->name, (a ? a : b)->layer, text(a), text(b),
              a && b && std::abs(a->value - b->value) <= kSettingRoundoff * std::abs(a->value));
    });
    // A fold joins several tensors of a layer, so they are compared a layer at a time.
    std::vector<Pair> layer;
    pair_by_name(of_a_.weights, of_b_.weights, [&](const Weight* a, const Weight* b) {
      if (!layer.empty() && (a ? a : b)->layer != layer[0].either().layer)
        finish_layer(std::exchange(layer, {}));
      ++report_.tensors;
      if (progress && a)
        progress(fmt::format("comparing tensor {} of {}", report_.tensors, of_a_.weights.size()));
      layer.push_back({a, b});
    });
    finish_layer(std::move(layer));
  }

 private:
  struct Pair {
    const Weight *a, *b;
    std::optional<WeightGap> gap;  // if both have it, in one shape

    const Weight& either() const { return a ? *a : *b; }
  };

  // Mistakes are tried on the Hugging Face side, because conversions start from there.
  bool is_forward() const { return of_a_.format == Format::hugging_face || of_b_.format == Format::gguf; }
  const Weight& source(const Pair& pair) const { return *(is_forward() ? pair.a : pair.b); }
  const Weight& converted(const Pair& pair) const { return *(is_forward() ? pair.b : pair.a); }

  bool lists_another() { return ++report_.diverged <= static_cast<int>(WeightsReport::kListed); }

  template <class Value>
  void setting(const std::string& name, int layer, const Value& a, const Value& b, bool same) {
    ++report_.settings;
    if (!same && lists_another())
      report_.wrong.push_back(
          {name, layer, {}, {}, "setting", fmt::format("it is {} in A, but {} in B", a, b)});
  }

  // Only a quantiser has a reason to fold scales in, so between two plain files that is a divergence.
  Folds folds_of(const std::vector<Pair>& layer) const {
    const auto fails = [](const Pair& pair) { return pair.gap && !pair.gap->passes(); };
    if (!any_quantised_ || std::ranges::none_of(layer, fails)) return {};
    WeightsByName sources, conversions;
    for (const Pair& pair : layer) {
      if (!pair.gap || std::isnan(pair.gap->score)) continue;
      sources[pair.a->name] = &source(pair);
      conversions[pair.a->name] = &converted(pair);
    }
    return find_folds(of_a_.model, layer[0].either().layer, sources, conversions);
  }

  void finish_layer(std::vector<Pair> layer) {
    poll_interrupt();
    reference::parallel_for(std::ssize(layer), [&](int64_t i) {
      Pair& pair = layer[i];
      if (pair.a && pair.b && pair.a->shape == pair.b->shape)
        pair.gap = weight_gap(converted(pair), source(pair));
    });
    Folds folds = folds_of(layer);
    reference::parallel_for(folds.found.empty() ? 0 : std::ssize(layer), [&](int64_t i) {
      Pair& pair = layer[i];
      const auto folded = folds.rescalings.find(pair.either().name);
      if (pair.gap && folded != folds.rescalings.end())
        pair.gap = weight_gap(converted(pair), source(pair), folded->second);
    });
    for (const Pair& pair : layer) {
      std::string folded_by;
      for (const Fold& fold : folds.found) {
        if (std::ranges::count(fold.readers, pair.either().name) > 0) folded_by = fold.maker;
      }
      tensor(pair, folds.rescalings[pair.either().name], folded_by);
    }
    for (Fold& fold : folds.found) {
      if (!is_forward()) std::tie(fold.least, fold.greatest) = std::pair(1 / fold.greatest, 1 / fold.least);
      report_.folds.push_back(std::move(fold));
    }
  }

  void tensor(const Pair& pair, const Rescaling& folded, const std::string& folded_by) {
    const Weight *a = pair.a, *b = pair.b, &either = pair.either();
    WrongWeight wrong{either.name, either.layer, either.stage};
    Mistake mistake{"missing", a ? "B does not have it" : "A does not have it"};
    if (pair.gap) {
      const WeightGap& gap = *pair.gap;
      if (is_quantised_weight(*a) || is_quantised_weight(*b)) {
        report_.quantised.push_back({a->name, a->layer, StorageError(*a).format(), StorageError(*b).format(),
                                     element_count(a->shape), gap});
      }
      if (gap.passes() && gap.score > report_.worst_score)
        std::tie(report_.worst_name, report_.worst_score) = std::pair(a->name, gap.score);
      if (gap.passes() || !lists_another()) return;
      wrong.score = gap.score;
      mistake = find_mistake({source(pair), converted(pair), is_forward() ? of_a_ : of_b_,
                              is_forward() ? "A" : "B", is_forward() ? "B" : "A", folded, folded_by},
                             gap);
    } else if (!lists_another()) {
      return;
    } else if (a && b) {
      mistake = {"shape",
                 fmt::format("its shape is {} in A, but {} in B", to_string(a->shape), to_string(b->shape))};
    }
    wrong.cause = mistake.cause;
    wrong.message = mistake.message;
    if (a) wrong.in_a = a->stored_name;
    if (b) wrong.in_b = b->stored_name;
    report_.wrong.push_back(std::move(wrong));
  }

  const Inventory &of_a_, &of_b_;
  WeightsReport& report_;
  const bool any_quantised_ = std::ranges::any_of(of_a_.weights, is_quantised_weight) ||
                              std::ranges::any_of(of_b_.weights, is_quantised_weight);
};

}  // namespace

Verdict WeightsReport::verdict() const {
  if (diverged > 0) return Verdict::diverged;
  const bool is_doubtful =
      std::ranges::any_of(quantised, [](const auto& each) { return each.gap.doubtful > 0; });
  return is_doubtful ? Verdict::inconclusive : Verdict::pass;
}

WeightsReport compare_weights(const std::string& a, const std::string& b,
                              const std::function<Model(const std::string&)>& open,
                              const std::function<void(const std::string&)>& progress) {
  WeightsReport report{a, b};
  const Model first = open(a), second = open(b);  // these keep a preset's files on the disk
  WeightChecker(inventory_of(first), inventory_of(second), report).run(progress);
  return report;
}

}  // namespace firstdiff
