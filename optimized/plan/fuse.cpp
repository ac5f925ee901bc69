#include "optimized/plan/fuse.h"

#include <optional>

#include "optimized/kernels/attention.h"
#include "optimized/kernels/sequel.h"
#include "optimized/kernels/swiglu.h"

namespace firstdiff::gpu {
namespace {

bool are_same(const Rows& a, const Rows& b) {
  return a.data == b.data && a.stride == b.stride && a.type == b.type;
}

bool are_same(const SlotRows& a, const SlotRows& b) {
  return are_same(a.rows, b.rows) && a.slot_stride == b.slot_stride && a.count == b.count && a.ring == b.ring;
}

// `x` and `width` are what the sequel reads.
std::optional<MatVecAndSequel> with_sequel(const MatVec& matvec, Sequel sequel, const Rows& x, int width) {
  if (matvec.rows > 1) return std::nullopt;  // another kernel takes those
  for (int i = 0; i < matvec.count; ++i) {
    const Projection& each = matvec.projections[i];
    if (!are_same(each.out.buffer, x) || each.weight.rows != width || each.choice.chosen) continue;
    sequel.projection = i;
    return MatVecAndSequel{matvec, sequel};
  }
  return std::nullopt;
}

std::optional<MatVecAndSequel> joined(const MatVec& matvec, const Conv& conv) {
  if (conv.gate.data) return std::nullopt;  // another block may be making it
  return with_sequel(matvec, {.conv = conv}, conv.history.x, conv.width);
}

std::optional<MatVecAndSequel> joined(const MatVec& matvec, const Argmax& argmax) {
  if (!argmax.tally) return std::nullopt;
  return with_sequel(matvec, {.argmax = argmax}, argmax.x, argmax.width);
}

std::optional<RopeAndAttend> joined(const RopeAndCache& rope, const Attend& attend) {
  const bool same_heads = rope.head_size == attend.head_size && rope.q.count == attend.map.heads &&
                          rope.k.count == attend.map.sources && are_same(rope.q.rotated.buffer, attend.q);
  const bool same_caches = are_same(rope.k_cache, attend.k_cache) && are_same(rope.v_cache, attend.v_cache) &&
                           rope.cache_head_stride == attend.head_size;
  const bool appends_last =
      rope.batch.row == attend.batch.row && rope.cache_offset == 0 && attend.mask_offset == 0;
  // Several blocks read each query, so it must not be turned in place.
  if (!same_heads || !same_caches || !appends_last || rope.q.x.data == attend.q.data) return std::nullopt;
  return RopeAndAttend{rope, attend};
}

std::optional<Conv> joined(const SwiGlu& product, Conv conv) {
  const bool plain = product.gating.activation == Activation::none && product.gating.sharpness == 0;
  if (!plain || product.width != conv.width || !are_same(product.out.buffer, conv.history.x)) {
    return std::nullopt;
  }
  conv.product = {product.gate, product.up, product.out};
  return conv;
}

// If the two have these types and can be joined, `first` becomes both, with the name of `named`.
template <class First, class Second>
bool join(Operation& first, const Operation& second, const Operation& named) {
  const auto* a = std::any_cast<First>(&first.params);
  const auto* b = std::any_cast<Second>(&second.params);
  if (!a || !b) return false;
  const auto both = joined(*a, *b);
  if (both) first = Operation::of(named.layer, named.name, *both);
  return both.has_value();
}

}  // namespace

void fuse_neighbours(Plan& plan) {
  std::vector<Operation>& all = plan.operations;
  for (size_t i = 1; i < all.size(); ++i) {
    Operation& first = all[i - 1];
    const Operation& second = all[i];
    if (join<MatVec, Conv>(first, second, first) || join<MatVec, Argmax>(first, second, first) ||
        join<RopeAndCache, Attend>(first, second, second) || join<SwiGlu, Conv>(first, second, second)) {
      all.erase(all.begin() + static_cast<std::ptrdiff_t>(i));
    }
  }
}

}  // namespace firstdiff::gpu
