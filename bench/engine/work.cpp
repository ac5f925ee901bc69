#include "bench/engine/work.h"

#include "optimized/kernels/argmax.h"
#include "optimized/kernels/attention.h"
#include "optimized/kernels/conv.h"
#include "optimized/kernels/experts.h"
#include "optimized/kernels/gather.h"
#include "optimized/kernels/mamba2_scan.h"
#include "optimized/kernels/matmul.h"
#include "optimized/kernels/matvec.h"
#include "optimized/kernels/rope.h"
#include "optimized/kernels/rwkv7.h"
#include "optimized/kernels/scan.h"
#include "optimized/kernels/sequel.h"
#include "optimized/kernels/swiglu.h"
#include "optimized/kernels/tiled_products.h"
#include "optimized/kernels/token_shift.h"

namespace firstdiff::bench {
namespace {

using namespace gpu;

// The bytes of `count` elements in each of those that are present.
double moved(double count, std::initializer_list<Rows> all) {
  double bytes = 0;
  for (const Rows& rows : all) bytes += rows.data ? count * info(rows.type).block_bytes : 0;
  return bytes;
}

// The same for caches, which may be in 8 bits.
double cached(double count, std::initializer_list<SlotRows> caches) {
  double bytes = 0;
  for (const SlotRows& cache : caches) {
    const CacheCoding::Kind kind = cache.coding.kind;
    bytes += kind == CacheCoding::none
                 ? moved(count, {cache.rows})
                 : count * (kind == CacheCoding::q8_0 ? 1 + 2.0 / CacheCoding::kBlock : 1);
  }
  return bytes;
}

double stored_bytes(const Matrix& w, int rows) {
  return static_cast<double>(byte_size(w.type, static_cast<int64_t>(rows) * w.columns));
}

// The rows are shared among so many matrices of a stack.
Work product(const Projection& p, double rows, int matrices = 1) {
  return {.weights = matrices * stored_bytes(p.weight, p.weight.rows),
          .activations = moved(rows * p.weight.columns, {p.input}) +
                         moved(rows * p.weight.rows, {p.out.buffer, p.addend, p.sum.buffer}),
          .flops = 2 * rows * p.weight.rows * p.weight.columns};
}

// In decode, each choice of an expert reads its matrix.
Work decode_product(const Projection& p, int rows) {
  return product(p, rows * p.choice.count, p.choice.count);
}

Work sum_of(std::initializer_list<Work> parts) {
  Work sum;
  for (const Work& part : parts) sum += part;
  return sum;
}

// `flops` is for one element of S and one token.
Work recurrence(const Scan& p, double flops, double activations) {
  const double elements = 1.0 * p.map.heads * p.key_size * p.value_size;
  return {.state = 2 * elements * sizeof(float),
          .activations = activations,
          .flops = flops * elements * p.batch.rows};
}

struct Counter {
  double position;

  Work operator()(const MatMul& p) const {
    const Matrix& w = p.projection.weight;
    return sum_of(
        {product(p.projection, p.rows), {.converted = moved(2.0 * w.rows * w.columns, {p.converted})}});
  }
  // Every expert is taken to have a pick, if there are enough.
  Work operator()(const TiledProducts& p) const {
    Work sum;
    for (const TiledProduct& each : std::span(p.products, p.count)) {
      const int rows = each.sharing > 0 ? p.picks.picks : p.rows;
      const int matrices = each.sharing > 0 ? std::min(rows, p.picks.experts) : 1;
      sum += product(each.up, rows, matrices);
      if (!each.gate.weight.data) continue;
      sum += sum_of({product(each.gate, rows, matrices),
                     {.activations = moved(1.0 * rows * each.up.weight.rows, {each.out.buffer})}});
    }
    return sum;
  }
  Work operator()(const Route& p) const {
    return {.activations = moved(1.0 * p.picks.rows * p.experts, {p.logits})};
  }
  Work operator()(const SortPicks& p) const { return {.activations = 2.0 * p.sorted.picks * sizeof(int)}; }
  Work operator()(const MixExperts& p) const {
    const double count = 1.0 * p.picks.rows * p.width;
    return {.activations = moved(count * p.picks.used, {p.products}) +
                           moved(count, {p.routed.buffer, p.shared, p.result.addend, p.result.sum.buffer})};
  }
  Work operator()(const MatVec& p) const {
    Work sum = (*this)(p.prologue);
    for (int i = 0; i < p.count; ++i) sum += decode_product(p.projections[i], p.rows);
    return sum;
  }
  Work operator()(const GatedMatVec& p) const {
    return sum_of({(*this)(p.prologue), decode_product(p.gate, p.rows), decode_product(p.up, p.rows)});
  }
  Work operator()(const ShiftedMatVec& p) const {
    return sum_of({(*this)(p.matvec), {.state = moved(p.matvec.prologue.width, {p.window.rows})}});
  }
  Work operator()(const BlendStep& p) const {
    Work sum{.state = moved(p.width, {p.history.window.rows, p.next.rows})};
    for (const BlendStep::Part& part : p.parts)
      sum += product(part.extra, p.batch.rows, p.batch.rows);  // each row reads it
    return sum;
  }
  Work operator()(const Blend& p) const {
    return {.activations = moved(1.0 * p.batch.rows * p.width, {p.history.x, p.extra, p.out.buffer})};
  }
  Work operator()(const Gather& p) const {
    return {.weights = stored_bytes(p.table, p.batch.rows),
            .activations = moved(1.0 * p.batch.rows * p.table.columns, {p.out.buffer})};
  }
  Work operator()(const RmsNorm& p) const {
    return {.activations = moved(1.0 * p.rows * p.width, {p.x, p.gate, p.out.buffer})};
  }
  Work operator()(const SwiGlu& p) const {
    return {.activations = moved(1.0 * p.rows * p.width, {p.gate, p.up, p.out.buffer})};
  }
  Work operator()(const Argmax& p) const { return {.activations = moved(1.0 * p.rows * p.width, {p.x})}; }
  Work operator()(const Conv& p) const {
    return {.weights = 1.0 * p.width * p.taps * sizeof(float),
            .state = moved(1.0 * p.width * (p.taps - 1), {p.history.window.rows, p.next.rows}),
            .activations = moved(1.0 * p.batch.rows * p.width, {p.history.x, p.out.buffer})};
  }
  Work operator()(const StoreWindow& p) const {
    const double count = 1.0 * p.width * p.next.count;
    return {.state = moved(count, {p.next.rows}), .activations = moved(count, {p.history.x})};
  }
  Work operator()(const RopeAndCache& p) const {
    const double head = 1.0 * p.batch.rows * p.head_size;
    return {.state = cached(head * p.k.count, {p.k_cache, p.v_cache}),
            .activations =
                moved(head * p.q.count, {p.q.x, p.q.rotated.buffer}) + moved(head * p.k.count, {p.k.x, p.v})};
  }
  Work operator()(const Attend& p) const {
    const double rows = p.batch.rows, width = 1.0 * p.map.heads * p.head_size;
    return {.state = cached((position + rows) * p.map.sources * p.head_size, {p.k_cache, p.v_cache}),
            .activations = moved(rows * width, {p.q, p.gate, p.out.buffer, p.gated.buffer}),
            .flops = 4 * width * rows * (position + (rows + 1) / 2)};
  }
  Work operator()(const DeltaScan& p) const {
    const Scan& s = p.scan;
    return recurrence(s, 7,
                      moved(1.0 * s.batch.rows * s.map.sources * s.key_size, {p.q, p.k}) +
                          moved(1.0 * s.batch.rows * s.map.heads * s.value_size, {p.v, s.out.buffer}));
  }
  Work operator()(const Rwkv6Scan& p) const {
    const Scan& s = p.scan;
    const double head = 1.0 * s.batch.rows * s.key_size;
    return recurrence(s, 5,
                      moved(head * s.map.sources, {p.k, p.v}) +
                          moved(head * s.map.heads, {p.r, p.log_decay, p.gate, p.gated.buffer}));
  }
  Work operator()(const Mamba2Scan& p) const {
    const Scan& s = p.scan;
    return recurrence(s, 5,
                      moved(1.0 * s.batch.rows * s.map.sources * s.key_size, {p.b, p.c}) +
                          moved(1.0 * s.batch.rows * s.map.heads * s.value_size, {p.u, s.out.buffer}));
  }
  Work operator()(const Rwkv7Scan& p) const {
    const Scan& s = p.scan;
    return recurrence(s, 9,
                      moved(1.0 * s.batch.rows * s.map.heads * s.key_size,
                            {p.keys.r, p.keys.k, p.keys.a_proj, p.v, p.log_decay, p.first_v, p.first_share,
                             p.mixed_v.buffer, s.out.buffer}));
  }
  Work operator()(const Rwkv7Gate& p) const {
    return {.activations = moved(1.0 * p.rows * p.heads * p.norm.size,
                                 {p.y, p.keys.r, p.keys.k, p.keys.a_proj, p.v, p.gate, p.out.buffer})};
  }
  Work operator()(const MatVecAndSequel& p) const {
    return sum_of({(*this)(p.matvec), (*this)(p.sequel.conv), (*this)(p.sequel.argmax)});
  }
  Work operator()(const RopeAndAttend& p) const { return sum_of({(*this)(p.rope), (*this)(p.attend)}); }
};

template <class Params, class... Others>
Work count_work(const gpu::Operation& operation, const Counter& counter) {
  if (const auto* params = std::any_cast<Params>(&operation.params)) return counter(*params);
  if constexpr (sizeof...(Others) > 0) {
    return count_work<Others...>(operation, counter);
  } else {
    throw std::invalid_argument("there is no count of the work of operation " + operation.name);
  }
}

}  // namespace

Work& Work::operator+=(const Work& other) {
  return *this = {weights + other.weights, state + other.state, activations + other.activations,
                  flops + other.flops, converted + other.converted};
}

Work work_of(const gpu::Operation& operation, int position) {
  return count_work<MatMul, MatVec, GatedMatVec, ShiftedMatVec, BlendStep, Blend, Gather, RmsNorm, SwiGlu,
                    Argmax, Conv, StoreWindow, RopeAndCache, Attend, DeltaScan, Rwkv6Scan, TiledProducts,
                    Route, SortPicks, MixExperts, Mamba2Scan, Rwkv7Scan, Rwkv7Gate, MatVecAndSequel,
                    RopeAndAttend>(operation, {1.0 * position});
}

Work work_of(const Plan& plan, int position) {
  Work sum;
  for (const gpu::Operation& operation : plan.operations) sum += work_of(operation, position);
  return sum;
}

}  // namespace firstdiff::bench
