#include "harness/jobs/rotary.h"

#include <mutex>
#include <set>

namespace firstdiff {
namespace {

using reference::Index;
using reference::Matrix;

class RotaryProbe : public reference::Taps, public reference::Rounding, public reference::Edits {
 public:
  explicit RotaryProbe(const Schema& schema) : schema_(schema) {}

  RotarySpans run(const Reference& model, Index tokens) && {
    tokens_ = tokens;
    const reference::Segment segment{0, 0, tokens};
    for (layer_ = 0; layer_ < schema_.layers(); ++layer_) {
      if (std::ranges::count(schema_.layer(layer_), Role::rotation, &StageInfo::role) == 0) continue;
      reference::Pass pass({&segment, 1}, *this, *this, this);
      model.layer(pass, layer_, Matrix::Ones(tokens, schema_.hidden()));
    }
    const RotarySpans turned = spans_;
    for (const StageInfo& stage : schema_.all()) follow_forwards(stage);
    for (const auto& [id, span] : turned) follow_backwards(schema_.at(id), span);
    return std::move(spans_);
  }

  bool tap(Stage, Matrix&) override { return false; }
  Matrix load(Stage, const reference::Segment&) override { return {}; }
  bool store(Stage, const reference::Segment&, Matrix&) override { return false; }
  Matrix earlier(TensorId id) override { return Matrix::Ones(tokens_, schema_.at(id).width()); }
  Matrix product(reference::Site, const Linear& linear, const Matrix& x) override {
    return Matrix::Ones(x.rows(), linear.outputs());
  }

  void edit(reference::Site site, Subject subject) override {
    const StageInfo* stage = schema_.find({layer_, site.stage});
    if (stage && site.part.empty() && reference::as<reference::Product>(subject)) products_.insert(stage->id);
    const auto* rotation = reference::as<reference::Rotation>(subject);
    if (!stage || stage->role != Role::rotation || !rotation || rotation->frequencies.empty()) return;
    const RotarySpan span{stage->axes[1] == "head" ? stage->head_width() : rotation->head_size,
                          rotation->first, std::ssize(rotation->frequencies),
                          rotation->step == 2 ? Pairs::interleaved : Pairs::halves};
    if (span.first + 2 * span.pairs <= span.period && stage->width() % span.period == 0)
      spans_[stage->id] = span;
  }

 private:
  // Latent attention's rotary key is the end of its projection, and of each head of the whole keys.
  static RotarySpan at_the_end_of(const StageInfo& stage, RotarySpan span) {
    span.first += stage.head_width() - span.period;
    span.period = stage.head_width();
    return span;
  }

  // Norms, copies and caches keep their channels.
  void follow_forwards(const StageInfo& stage) {
    if (spans_.contains(stage.id) || products_.contains(stage.id) || stage.inputs.empty()) return;
    const auto input = spans_.find(stage.inputs.back());
    if (input == spans_.end()) return;
    if (stage.inputs.size() == 1 && stage.width() == schema_.at(input->first).width()) {
      spans_[stage.id] = input->second;
    } else if (stage.role == Role::rotation && stage.head_width() >= input->second.period) {
      spans_[stage.id] = at_the_end_of(stage, input->second);
    }
  }

  // As far as the projection, whose rows an engine has permuted. A gated one has a gate after each query.
  void follow_backwards(const StageInfo& stage, RotarySpan span) {
    if (products_.contains(stage.id) || stage.inputs.size() != 1) return;
    const StageInfo& input = schema_.at(stage.inputs[0]);
    if (input.role == Role::norm || input.role == Role::residual) return;
    if (input.id.stage == Stage::kv_a_proj) {
      span = at_the_end_of(input, span);
    } else if (input.id.stage == Stage::q_proj && input.width() == 2 * stage.width()) {
      span.period *= 2;
    } else if (input.width() != stage.width()) {
      return;
    }
    spans_[input.id] = span;
    follow_backwards(input, span);
  }

  const Schema& schema_;
  Index tokens_ = 0;
  int layer_ = 0;
  std::set<TensorId> products_;
  RotarySpans spans_;
};

RotarySpans find_rotary_spans(const Reference& given) {
  const Step step{-1, {0, 0}};
  const auto prepared = given.prepared_for({&step, 1}, false, [](const std::string&) {});
  const Reference& model = prepared ? *prepared : given;
  return RotaryProbe(model.schema).run(model, std::ssize(step.tokens));
}

}  // namespace

MappedModel as_mapped(const Reference& model) {
  struct Found {
    std::once_flag once;
    RotarySpans spans;
  };
  return {&model.schema, [&model, found = std::make_shared<Found>()]() -> const RotarySpans& {
            std::call_once(found->once, [&] { found->spans = find_rotary_spans(model); });
            return found->spans;
          }};
}

}  // namespace firstdiff
