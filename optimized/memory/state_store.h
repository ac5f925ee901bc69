#pragma once

#include <algorithm>
#include <vector>

#include "core/engine.h"
#include "optimized/kernels/views.h"
#include "optimized/plan/plan.h"

namespace firstdiff::gpu {

// The caches, windows and recurrent states of every sequence slot, all zero at first. Recurrent states are
// f32, and the others have the activations' type, unless the options ask for caches in 8 bits. A sliding
// cache is a ring, and latent attention has only its latent pair of caches.
class StateStore {
 public:
  // The rows of a ring beyond its window. They let a rollback of so many tokens just shorten the sequence.
  static constexpr int kSpareRows = 8;

  // Where one sequence's state lies: an address for each state of the model.
  using Place = std::vector<std::byte*>;

  // A sequence's state outside the slots.
  struct Image {
    Buffer memory;
    Place place;
  };

  // Throws InputError if a cache cannot be kept in the type that the options ask for.
  StateStore(const Schema& stages, const CacheScales& scales, const EngineConfig& config,
             const Device& device);

  // Whether all state is caches, which can be cut short.
  bool only_caches() const;
  // Whether the rings still have all that the token at `position` sees, after `reached` tokens were written.
  bool rings_serve(int position, int reached) const;
  SlotRows rows(TensorId id) const;
  RecurrentState recurrent(TensorId id) const;

  Place slot(int slot) const;
  Place zeros() const { return Place(arrays_.size()); }  // only to copy from
  Image allocate(int length) const;

  // Copies every window and recurrent state, and the rows that `length` tokens fill in every cache.
  Plan copy(PlanKind kind, const Place& to, const Place& from, int length) const;
  // An 8-bit cache is sent as attention reads it.
  void send(int slot, int length, Sink& sink) const;

 private:
  struct Array {
    const StageInfo* stage;
    DType type;
    int capacity;    // rows in a slot
    int64_t stride;  // of a row, in elements of `type`
    CacheCoding coding;
    Buffer memory, head_scales;

    int rows(int length) const {
      return stage->kind == StageKind::cache ? std::min(length, capacity) : capacity;
    }
    int64_t bytes(int length) const { return byte_size(type, rows(length) * stride); }
  };

  void give_coding(Array& cache, const CacheScales& scales) const;
  const Array& array(TensorId id) const;

  const Device& device_;
  std::vector<Array> arrays_;
};

}  // namespace firstdiff::gpu
