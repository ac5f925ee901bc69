// Owns the objects behind one kind of opaque handle, so that a stale handle is an error.
#pragma once

#include <map>
#include <memory>
#include <utility>

#include "optimized/sim/failure.h"

namespace firstdiff::sim {

template <class T>
class Handles {
 public:
  explicit Handles(const char* noun) : noun_(noun) {}

  T* add(T value) {
    auto object = std::make_shared<T>(std::move(value));
    return live_.emplace(object.get(), object).first->second.get();
  }

  const std::shared_ptr<T>& at(const T* handle) const {
    const auto found = live_.find(handle);
    if (found == live_.end()) throw Failure(cudaErrorInvalidResourceHandle, "not a live {}", noun_);
    return found->second;
  }

  void remove(const T* handle) { live_.erase(at(handle).get()); }

  auto begin() const { return live_.begin(); }
  auto end() const { return live_.end(); }

 private:
  const char* noun_;
  std::map<const T*, std::shared_ptr<T>> live_;
};

}  // namespace firstdiff::sim
