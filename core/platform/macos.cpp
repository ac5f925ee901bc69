// macOS's side of this folder. It is compiled against macOS's headers, but has never been run.
#include <crt_externs.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <malloc/malloc.h>
#include <sys/event.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "core/platform/machine.h"
#include "core/platform/process.h"
#include "core/platform/signals.h"
#include "core/platform/system.h"

namespace firstdiff::platform {
namespace {

// Copies that close on exec. They lie above the numbers that a child is given, since posix_spawn may leave
// that flag on a descriptor that it copies to itself.
system::Ends kept_from_children(std::array<int, 2> numbers) {
  const Descriptor first(numbers[0]), second(numbers[1]);
  const auto copy = [](const Descriptor& end) {
    return Descriptor(fcntl(end.number(), F_DUPFD_CLOEXEC, kParentSocket + 1));
  };
  system::Ends ends{copy(first), copy(second)};
  return ends[0].number() < 0 || ends[1].number() < 0 ? system::Ends() : std::move(ends);
}

task_vm_info_data_t task_memory() {
  task_vm_info_data_t info{};
  mach_msg_type_number_t count = TASK_VM_INFO_COUNT;
  task_info(mach_task_self(), TASK_VM_INFO, reinterpret_cast<task_info_t>(&info), &count);
  return info;
}

}  // namespace

system::Ends system::open_pipe() {
  std::array ends{-1, -1};
  return pipe(ends.data()) == 0 ? kept_from_children(ends) : Ends();
}

system::Ends system::open_socket_pair() {
  std::array ends{-1, -1};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) return {};
  constexpr int kOn = 1, kBufferBytes = 1 << 20;  // The default of 8 kB would make a tensor many calls.
  for (const int end : ends) {
    setsockopt(end, SOL_SOCKET, SO_NOSIGPIPE, &kOn, sizeof kOn);
    for (const int buffer : {SO_SNDBUF, SO_RCVBUF})
      setsockopt(end, SOL_SOCKET, buffer, &kBufferBytes, sizeof kBufferBytes);
  }
  return kept_from_children(ends);
}

// Opening it copies the descriptor, so the two share an offset. We and HDF5 read with pread, which has none.
std::filesystem::path system::path_of(int descriptor) { return "/dev/fd/" + std::to_string(descriptor); }

char** system::environment() { return *_NSGetEnviron(); }

void system::forbid_core_dump() {
  const rlimit none{0, 0};
  setrlimit(RLIMIT_CORE, &none);
}

int usable_cores() { return static_cast<int>(std::max(1L, sysconf(_SC_NPROCESSORS_ONLN))); }

int64_t resident_bytes() { return static_cast<int64_t>(task_memory().phys_footprint); }

void keep_freed_pages() {}  // The allocator keeps large blocks by itself, and has no settings.

void return_freed_pages() { malloc_zone_pressure_relief(nullptr, 0); }

// Releases before macOS 12 accept this limit and do not enforce it.
void limit_new_memory(size_t bytes) {
  const rlim_t most = task_memory().virtual_size + bytes;
  const rlimit limit{most, most};
  setrlimit(RLIMIT_AS, &limit);
}

// With EV_CLEAR, each message wakes it once, and so does the end.
void await_parents_end() {
  const Descriptor queue(kqueue());
  struct kevent event {};
  EV_SET(&event, kParentSocket, EVFILT_READ, EV_ADD | EV_CLEAR, 0, 0, nullptr);
  if (kevent(queue.number(), &event, 1, nullptr, 0, nullptr) != 0) {
    for (;;) pause();  // It cannot tell, and to return would end a worker that is still wanted.
  }
  while (kevent(queue.number(), nullptr, 0, &event, 1, nullptr) <= 0 || (event.flags & EV_EOF) == 0) continue;
}

std::filesystem::path own_program() {
  uint32_t size = 0;
  _NSGetExecutablePath(nullptr, &size);
  std::string path(size, '\0');
  _NSGetExecutablePath(path.data(), &size);
  std::error_code ignored;
  return std::filesystem::canonical(path.c_str(), ignored);
}

std::string symbol_at(const void* function) {
  Dl_info info{};
  return dladdr(function, &info) != 0 && info.dli_saddr == function && info.dli_sname ? info.dli_sname : "";
}

FaultOrigin origin_of(const siginfo_t& fault) {
  return fault.si_code <= 0 || fault.si_code >= SI_USER ? FaultOrigin::sent : FaultOrigin::address;
}

}  // namespace firstdiff::platform
