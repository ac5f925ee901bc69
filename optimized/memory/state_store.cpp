#include "optimized/memory/state_store.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "optimized/kernels/cache.h"
#include "optimized/kernels/copy.h"

namespace firstdiff::gpu {
namespace {

bool is_kept(const Schema& stages, const StageInfo& stage) {
  const bool expanded = stage.id.stage == Stage::k_cache || stage.id.stage == Stage::v_cache;
  return stage.is_state() && !(expanded && stages.find({stage.id.layer, Stage::latent_cache}));
}

int capacity_of(const StageInfo& stage, int context) {
  if (stage.kind != StageKind::cache) return stage.rows;
  return stage.reach > 0 && stage.reach < context - StateStore::kSpareRows
             ? stage.reach + StateStore::kSpareRows
             : context;
}

}  // namespace

StateStore::StateStore(const Schema& stages, const CacheScales& scales, const EngineConfig& config,
                       const Device& device)
    : device_(device) {
  for (const StageInfo& stage : stages.all()) {
    if (!is_kept(stages, stage)) continue;
    Array array{&stage, stage.kind == StageKind::accumulated ? DType::f32 : config.precision,
                capacity_of(stage, config.context), stage.width()};
    if (stage.kind == StageKind::cache && device.switches().kv_cache != CacheCoding::none)
      give_coding(array, scales);
    array.memory = Buffer(array.bytes(config.context) * config.sequences);
    enqueue(Copy{array.memory.data(), nullptr, array.memory.size()}, device);
    arrays_.push_back(std::move(array));
  }
  device.synchronise();
}

void StateStore::give_coding(Array& cache, const CacheScales& scales) const {
  constexpr int kSectorBytes = 32;
  const StageInfo& stage = *cache.stage;
  const auto width = static_cast<int>(stage.width()), head_size = static_cast<int>(stage.row.back());
  CacheCoding& coding = cache.coding = {device_.switches().kv_cache, cache.type, width, head_size};
  const auto refuse = [&](const std::string& cause) {
    throw InputError(fmt::format("the CUDA engine cannot keep {} in {}, as {}", name_of(stage.id),
                                 cache_name(coding.kind), cause));
  };
  int bytes = width;
  if (coding.kind == CacheCoding::q8_0) {
    if (head_size % CacheCoding::kBlock != 0) {
      refuse(
          fmt::format("its heads of {} channels are not whole blocks of {}; kv_cache=fp8_e4m3 takes any size",
                      head_size, CacheCoding::kBlock));
    }
    bytes += width / CacheCoding::kBlock * 2;
  } else {
    const auto found = scales.find(stage.id);
    const std::vector<double> given = found == scales.end() ? std::vector{1.0} : found->second;
    std::vector<float> by_head(width / head_size);
    if (given.size() != 1 && given.size() != by_head.size())
      refuse(fmt::format("the checkpoint has {} scales for its {} heads", given.size(), by_head.size()));
    for (size_t h = 0; h < by_head.size(); ++h) by_head[h] = static_cast<float>(given[h % given.size()]);
    cache.head_scales = Buffer(std::ssize(by_head) * sizeof(float));
    device_.upload(cache.head_scales.data(), by_head.data(), cache.head_scales.size());
    coding.head_scales = cache.head_scales.as<float>();
  }
  cache.type = DType::f32;
  cache.stride = (bytes + kSectorBytes - 1) / kSectorBytes * kSectorBytes / sizeof(float);
}

bool StateStore::only_caches() const {
  return std::ranges::all_of(arrays_, [](const Array& each) { return each.stage->kind == StageKind::cache; });
}

bool StateStore::rings_serve(int position, int reached) const {
  return std::ranges::all_of(arrays_, [&](const Array& each) {
    const int reach = each.stage->reach, first_held = reached - each.capacity;
    return reach == 0 || first_held <= std::max(position - reach + 1, 0);
  });
}

const StateStore::Array& StateStore::array(TensorId id) const {
  const auto found = std::ranges::find(arrays_, id, [](const Array& each) { return each.stage->id; });
  if (found == arrays_.end()) throw std::logic_error("this model has no state " + name_of(id));
  return *found;
}

SlotRows StateStore::rows(TensorId id) const {
  const Array& state = array(id);
  return {{state.memory.data(), state.stride, state.type},
          state.capacity * state.stride,
          state.capacity,
          state.stage->reach > 0,
          state.coding};
}

RecurrentState StateStore::recurrent(TensorId id) const {
  const Array& state = array(id);
  const int64_t head = state.stage->width();
  return {state.memory.as<float>(), state.capacity * head, head, static_cast<int>(state.stage->row[1]), 1};
}

StateStore::Place StateStore::slot(int slot) const {
  Place place;
  for (const Array& each : arrays_) place.push_back(each.memory.data() + slot * each.bytes(each.capacity));
  return place;
}

StateStore::Image StateStore::allocate(int length) const {
  int64_t total = 0;
  for (const Array& each : arrays_) total += each.bytes(length);
  Image image{Buffer(total)};
  std::byte* next = image.memory.data();
  for (const Array& each : arrays_) {
    image.place.push_back(next);
    next += each.bytes(length);
  }
  return image;
}

Plan StateStore::copy(PlanKind kind, const Place& to, const Place& from, int length) const {
  Plan plan{kind};
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const TensorId id = arrays_[i].stage->id;
    plan.operations.push_back(Operation::of(id.layer, std::string(name_of(id.stage)),
                                            Copy{to[i], from[i], arrays_[i].bytes(length)}));
  }
  return plan;
}

void StateStore::send(int slot, int length, Sink& sink) const {
  const Place place = this->slot(slot);
  std::vector<std::byte> host;
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Array& state = arrays_[i];
    const bool coded = state.coding.kind != CacheCoding::none;
    const DType type = coded ? state.coding.precision : state.type;
    const auto count = state.rows(length), width = static_cast<int>(state.stage->width());
    host.resize(byte_size(type, int64_t{count} * width));
    const Buffer decoded = coded ? Buffer(std::ssize(host)) : Buffer();
    if (coded)
      enqueue(DecodeCache{rows(state.stage->id), slot, count, width, {decoded.data(), width, type}}, device_);
    device_.download(host.data(), coded ? decoded.data() : place[i], std::ssize(host));
    Shape shape = state.stage->row;
    shape.insert(shape.begin(), count);
    sink.tensor(slot, state.stage->id, {type, shape, host});
  }
}

}  // namespace firstdiff::gpu
