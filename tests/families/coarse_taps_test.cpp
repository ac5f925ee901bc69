// The CUDA engine on the same families, seen through few taps.
#include <gmock/gmock.h>

#include "harness/jobs/model_source.h"
#include "harness/jobs/run.h"
#include "harness/scenario/builtin.h"
#include "tests/families/rig.h"
#include "tests/support/on_model.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using enum Stage;

const std::set<Stage> kOutputs{output, logits};
const std::set<Stage> kOutputsAndStates{output,     logits,      k_cache,         v_cache,
                                        conv_state, shift_state, mlp_shift_state, recurrent_state};

MemoryTrace emulate(const Model& model, const Scenario& scenario, DType precision,
                    const std::string& fault = "") {
  Launcher launcher({build_dir() / "lib/firstdiff", "cuda-sim", precision, fault});
  MemoryTrace trace;
  record(launcher, model, scenario, trace);
  return trace;
}

class CoarseTaps : public testing::TestWithParam<std::string> {
 protected:
  const std::string preset = "tiny:" + GetParam();
  const Model model = open_model(preset);
};

TEST_P(CoarseTaps, RaiseNoFalseAlarm) {
  constexpr std::array kPrecisions{DType::bf16, DType::f16, DType::f32};
  size_t turn = 0;
  for (const Scenario& scenario : select_scenarios(full() ? "all" : "rollback", model, {})) {
    const DType precision = kPrecisions[turn++ % kPrecisions.size()];
    SCOPED_TRACE(scenario.name + " " + std::string(info(precision).name));
    const MemoryTrace trace = emulate(model, scenario, precision);
    EXPECT_EQ(outcome_of(check_with(model, trace, kOutputs)), "pass");
    EXPECT_EQ(outcome_of(check_with(model, trace, kOutputsAndStates)), "pass");
    EXPECT_THAT(outcome_of(check_with(model, trace, {logits})), testing::AnyOf("pass", "inconclusive"));
  }
}

TEST_P(CoarseTaps, ShowEachFaultInItsLayerWithNoWrongCause) {
  int planted = 0;
  for (const FaultInfo& fault : Launcher({build_dir() / "lib/firstdiff", "cuda-sim"}).faults()) {
    if (fault.model != preset || (++planted > 1 && !full())) continue;
    const MemoryTrace trace =
        emulate(model, select_scenarios(fault.scenario, model, {}).at(0), DType::f16, fault.name);
    const ScenarioResult result = check_with(model, trace, kOutputs);
    ASSERT_TRUE(result.first) << fault.name;
    EXPECT_EQ(result.first->tensor.value().layer, fault.tensor.value().layer) << fault.name;
    EXPECT_THAT(result.first->cause, testing::AnyOf(fault.cause, Cause::unexplained))
        << fault.name << ": " << result.first->message;
    RecordProperty(fault.name, outcome_of(result));
  }
  EXPECT_GE(planted, 3);
}

INSTANTIATE_TEST_SUITE_P(Tiny, CoarseTaps,
                         testing::Values("granitemoehybrid", "lfm2", "rwkv7", "qwen3_5_moe"),
                         [](const auto& each) { return each.param; });

}  // namespace
}  // namespace firstdiff::test
