// The cores and the memory that this process has.
#pragma once

#include <cstddef>
#include <cstdint>

namespace firstdiff::platform {

// How many cores this process may run on, which taskset and a container's cpuset narrow.
int usable_cores();

// The memory in use, without mapped files. It is 0 where the system does not say.
int64_t resident_bytes();

// Makes the allocator keep freed pages for the next allocation. It affects the whole process.
void keep_freed_pages();
void return_freed_pages();

// From now on, allocations fail once they have taken this much more memory.
void limit_new_memory(size_t bytes);

// Kills this process once it has used this much more CPU time. Each call replaces the last one's limit.
void limit_cpu_time(double seconds);

}  // namespace firstdiff::platform
