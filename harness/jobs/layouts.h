// Whether a diverging tensor has the right values in another order.
#pragma once

#include "harness/judge/judge.h"
#include "harness/trace/ranks.h"

namespace firstdiff {

// A layout under which the judgement's first divergence comes near its replay, and with it any later ones
// that do. It proves nothing until the trace has been judged under it. The evidence is a view of these ranks.
std::optional<OwnLayout> likelier_layout(const Ranks& ranks, const Evidence& evidence,
                                         const Judgement& judgement);

}  // namespace firstdiff
