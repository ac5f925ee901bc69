// Copies and fills. Each takes effect as late as CUDA's "API synchronization behavior" allows.
#include <cuda_runtime.h>

#include <cstring>
#include <memory>

#include "optimized/sim/launch_log.h"
#include "optimized/sim/runtime/errors.h"

using namespace firstdiff::sim;

namespace {

// CUDA may wait for the stream instead of staging a pageable source. That spares a second copy of a model.
constexpr size_t kStagingBytes = 1 << 20;

struct Copy {
  void* to;
  size_t to_pitch;
  const void* from;
  size_t from_pitch;
  size_t width;
  size_t height;

  size_t extent(size_t pitch) const {
    size_t bytes = 0;
    if (__builtin_mul_overflow(height - 1, pitch, &bytes) || __builtin_add_overflow(bytes, width, &bytes)) {
      throw Failure(cudaErrorInvalidValue, "{} rows with a pitch of {} overflow", height, pitch);
    }
    return bytes;
  }

  void run() const {
    if (is_dry_run()) return;
    for (size_t row = 0; row < height; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * to_pitch,
                  static_cast<const std::byte*>(from) + row * from_pitch, width);
    }
  }

  // Both sides are lists of rows in rising order, so one merge finds any two that meet.
  bool overlaps() const {
    for (size_t i = 0, j = 0; i < height && j < height;) {
      const uintptr_t target = reinterpret_cast<uintptr_t>(to) + i * to_pitch;
      const uintptr_t source = reinterpret_cast<uintptr_t>(from) + j * from_pitch;
      if (target < source + width && source < target + width) return true;
      ++(target < source ? i : j);
    }
    return false;
  }
};

struct Route {
  Space to;
  Space from;
};

Route find_route(const Device& device, const Copy& copy) {
  return {device.memory.classify(copy.to, copy.extent(copy.to_pitch), "the destination"),
          device.memory.classify(copy.from, copy.extent(copy.from_pitch), "the source")};
}

void check_side(const char* side, Space space, bool declared_device) {
  if ((space == Space::kDevice) == declared_device) return;
  throw Failure(cudaErrorInvalidValue, "the {} is {} memory, but the kind of copy says otherwise", side,
                declared_device ? "host" : "device");
}

void check_kind(Route route, cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDefault) return;
  if (kind > cudaMemcpyDefault) throw Failure(cudaErrorInvalidMemcpyDirection, "kind {}", int{kind});
  check_side("destination", route.to, kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice);
  check_side("source", route.from, kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice);
}

// The source is read now, and the destination is written when the stream gets there.
void submit_staged(Device& device, Copy copy, cudaStream_t stream) {
  const std::shared_ptr<std::byte[]> staging(new std::byte[copy.width * copy.height]);
  Copy{staging.get(), copy.width, copy.from, copy.from_pitch, copy.width, copy.height}.run();
  copy.from = staging.get();
  copy.from_pitch = copy.width;
  device.submit(stream, [copy, staging] { copy.run(); });
}

void submit_copy(Device& device, const Copy& copy, cudaMemcpyKind kind, cudaStream_t stream, bool async) {
  if (copy.width > copy.to_pitch || copy.width > copy.from_pitch) {
    throw Failure(cudaErrorInvalidPitchValue, "rows of {} bytes with pitches of {} and {}", copy.width,
                  copy.to_pitch, copy.from_pitch);
  }
  if (copy.width == 0 || copy.height == 0) return;
  const Route route = find_route(device, copy);
  check_kind(route, kind);
  if (copy.overlaps()) throw Failure(cudaErrorInvalidValue, "the source and the destination overlap");

  const bool capturing = device.is_capturing(stream);
  const bool uploads = route.to == Space::kDevice && route.from != Space::kDevice;
  if (!capturing && uploads && route.from == Space::kPageable && copy.width * copy.height <= kStagingBytes) {
    if (!async) device.synchronize(stream);
    return submit_staged(device, copy, stream);
  }
  device.submit(stream, [&device, copy] {
    find_route(device, copy);  // A graph can outlive its buffers.
    copy.run();
  });
  const bool within_device = route.to == Space::kDevice && route.from == Space::kDevice;
  const bool within_host = route.to != Space::kDevice && route.from != Space::kDevice;
  const bool pageable = route.to == Space::kPageable || route.from == Space::kPageable;
  if (!capturing && !within_device && (!async || pageable || within_host)) device.synchronize(stream);
}

void submit_fill(Device& device, void* to, int value, size_t bytes, cudaStream_t stream, bool async) {
  if (bytes == 0) return;
  const Space space = device.memory.classify(to, bytes, "the destination");
  if (space == Space::kPageable) throw Failure(cudaErrorInvalidValue, "the destination is host memory");
  device.submit(stream, [=, &device] {
    device.memory.classify(to, bytes, "the destination of a fill");
    if (!is_dry_run()) std::memset(to, value, bytes);
  });
  if (!async && space == Space::kPinned) device.synchronize(stream);
}

}  // namespace

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return runtime_call(__func__, [&](Device& device) {
    submit_copy(device, {to, bytes, from, bytes, bytes, 1}, kind, nullptr, /*async=*/false);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return runtime_call(__func__, [&](Device& device) {
    submit_copy(device, {to, bytes, from, bytes, bytes, 1}, kind, stream, /*async=*/true);
  });
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  return runtime_call(__func__, [&](Device& device) {
    submit_copy(device, {to, to_pitch, from, from_pitch, width, height}, kind, stream, /*async=*/true);
  });
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return runtime_call(
      __func__, [&](Device& device) { submit_fill(device, to, value, bytes, nullptr, /*async=*/false); });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return runtime_call(__func__,
                      [&](Device& device) { submit_fill(device, to, value, bytes, stream, /*async=*/true); });
}
