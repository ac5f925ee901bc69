#include "harness/judge/impact.h"

#include "core/interrupt.h"
#include "harness/result/logit_shift.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {

std::optional<Impact> measure_impact(const Evidence& evidence, FreeRun& free_run,
                                     std::vector<Moment>& moments) {
  ImpactTally tally(moments);
  for (const Window& window : head_windows(evidence, free_run.writes())) {
    poll_interrupt();
    const Case c(evidence, {window});
    const Matrix expected = free_run.run(c);
    free_run.flush();
    if (!c.tapped.contains(Stage::logits)) continue;
    std::vector<LogitShift> shifts(expected.rows());
    reference::parallel_for(expected.rows(), [&](Index t) {
      shifts[t] = LogitShift::of(reference::elements(c.tapped.at(Stage::logits).row(t)),
                                 reference::elements(expected.row(t)));
    });
    for (const reference::Segment& s : window.segments(evidence.history())) {
      for (Index t = s.first; t < s.first + s.rows; ++t) tally.add(s.id, shifts[t]);
    }
  }
  free_run.finish();
  return tally.impact();
}

}  // namespace firstdiff
