#include "optimized/plan/lookahead.h"

#include "optimized/kernels/matvec.h"

namespace firstdiff::gpu {

void link_products(Plan& plan, const Device& device) {
  Lookahead* of_last = nullptr;
  const auto link = [&](const MatVec& product, int matrices, Lookahead& own) {
    if (of_last) *of_last = first_reads(product, matrices, device);
    of_last = &own;
  };
  for (Operation& operation : plan.operations) {
    if (auto* plain = std::any_cast<MatVec>(&operation.params)) {
      link(*plain, 1, plain->next);
    } else if (auto* gated = std::any_cast<GatedMatVec>(&operation.params)) {
      link(gated->both(), 2, gated->next);
    } else if (auto* shifted = std::any_cast<ShiftedMatVec>(&operation.params)) {
      link(shifted->matvec, 1, shifted->matvec.next);
    }
  }
}

}  // namespace firstdiff::gpu
