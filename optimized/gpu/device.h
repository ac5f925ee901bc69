// The CUDA runtime as the engine's host code sees it. No CUDA header appears here, so that code is compiled
// once and linked with either build of the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "optimized/switches.h"

namespace firstdiff::gpu {

// Whether this build runs its kernels on the emulator.
bool is_emulated();

// Throws Unavailable if there is no driver, or no GPU that the kernels were built for.
void require_device();

// Device memory, with undefined content at first.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t bytes);

  std::byte* data() const { return data_.get(); }
  int64_t size() const { return size_; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }

 private:
  struct Free {
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Free> data_;
  int64_t size_ = 0;
};

// Pinned host memory, which the device writes directly.
class HostBuffer {
 public:
  explicit HostBuffer(int64_t bytes);

  std::byte* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Free> data_;
};

// One stream, which orders all of an engine's work, and a cuBLAS handle bound to it.
class Device {
 public:
  struct Handles;  // in runtime.cuh

  explicit Device(Switches switches = {});
  ~Device();

  const Handles& handles() const { return *handles_; }
  const std::string& name() const { return name_; }
  int multiprocessors() const { return multiprocessors_; }
  int shared_limit() const { return shared_limit_; }  // bytes, for a kernel that opts in
  Switches switches() const { return switches_; }

  // These only enqueue. Pageable memory is read before the call returns.
  void start_upload(void* to, const void* host, int64_t bytes) const;
  void start_download(void* host, const void* from, int64_t bytes) const;

  // These wait for the stream.
  void upload(void* to, const void* host, int64_t bytes) const;
  void download(void* host, const void* from, int64_t bytes) const;
  void synchronise() const;

 private:
  std::unique_ptr<Handles> handles_;
  std::string name_;
  int multiprocessors_ = 0;
  int shared_limit_ = 0;
  Switches switches_;
};

// Work captured once and replayed with the same arguments.
class Graph {
 public:
  // `record` may only enqueue: it must not allocate or wait.
  Graph(const Device& device, const std::function<void()>& record);
  ~Graph();

  void replay() const;

 private:
  struct Executable;
  const Device& device_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace firstdiff::gpu
