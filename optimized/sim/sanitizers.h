// ASan's and TSan's hooks. They are weak, so one build of the emulator serves programs with and without them.
#pragma once

#include <cstddef>

#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** bottom, size_t* size);
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* address, size_t size);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* address, size_t size);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void* fiber);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* token);
[[gnu::weak]] void __tsan_release(void* token);
}
#pragma GCC visibility pop

namespace firstdiff::sim {

inline bool under_asan() { return &__asan_poison_memory_region != nullptr; }
inline bool under_tsan() { return &__tsan_create_fiber != nullptr; }
inline bool under_sanitizer() { return under_asan() || under_tsan(); }

}  // namespace firstdiff::sim
