// Linux's side of this folder.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>
#include <vector>

#include "core/platform/machine.h"
#include "core/platform/process.h"
#include "core/platform/signals.h"
#include "core/platform/system.h"

namespace firstdiff::platform {
namespace {

struct MemoryUse {
  int64_t mapped = 0, resident = 0, shared = 0;
};

MemoryUse memory_use() {
  MemoryUse pages;
  std::ifstream("/proc/self/statm") >> pages.mapped >> pages.resident >> pages.shared;
  const int64_t page = sysconf(_SC_PAGESIZE);
  return {pages.mapped * page, pages.resident * page, pages.shared * page};
}

template <class Entry>
std::vector<Entry> read_table(std::ifstream& file, size_t offset, size_t bytes) {
  std::vector<Entry> table(bytes / sizeof(Entry));
  file.seekg(static_cast<std::streamoff>(offset));
  file.read(reinterpret_cast<char*>(table.data()), static_cast<std::streamsize>(bytes));
  return table;
}

}  // namespace

system::Ends system::open_pipe() {
  std::array ends{-1, -1};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return {};
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

system::Ends system::open_socket_pair() {
  std::array ends{-1, -1};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return {};
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

std::filesystem::path system::path_of(int descriptor) {
  return "/proc/self/fd/" + std::to_string(descriptor);
}

char** system::environment() { return environ; }

// A limit of 0 would not do, since the kernel ignores it where dumps go to a program.
void system::forbid_core_dump() { prctl(PR_SET_DUMPABLE, 0); }

int usable_cores() {
  std::array<cpu_set_t, 8> cores{};  // Linux supports 8192 cores, and one set holds 1024.
  return sched_getaffinity(0, sizeof cores, cores.data()) == 0 ? CPU_COUNT_S(sizeof cores, cores.data()) : 1;
}

int64_t resident_bytes() {
  const MemoryUse use = memory_use();
  return use.resident - use.shared;
}

void keep_freed_pages() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  mallopt(M_TOP_PAD, 64 << 20);
  mallopt(M_ARENA_MAX, 1);  // Otherwise each thread keeps the most that it ever had.
#endif
}

void return_freed_pages() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void limit_new_memory(size_t bytes) {
  const rlim_t most = memory_use().mapped + bytes;
  const rlimit limit{most, most};
  setrlimit(RLIMIT_AS, &limit);
}

void await_parents_end() {
  pollfd closed{kParentSocket, POLLRDHUP, 0};
  while (poll(&closed, 1, -1) <= 0) continue;
}

std::filesystem::path own_program() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored);
}

// dladdr knows no local symbols, so the file's own table is read.
std::string symbol_at(const void* function) {
  Dl_info info{};
  link_map* object = nullptr;
  if (dladdr1(function, &info, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP) == 0) return {};
  std::ifstream file(*object->l_name != 0 ? object->l_name : "/proc/self/exe", std::ios::binary);
  const auto header = read_table<ElfW(Ehdr)>(file, 0, sizeof(ElfW(Ehdr))).front();
  const auto sections = read_table<ElfW(Shdr)>(file, header.e_shoff, header.e_shnum * sizeof(ElfW(Shdr)));
  for (const auto& section : sections) {
    if (section.sh_type != SHT_SYMTAB) continue;
    for (const auto& symbol : read_table<ElfW(Sym)>(file, section.sh_offset, section.sh_size)) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC) continue;
      if (object->l_addr + symbol.st_value != reinterpret_cast<uintptr_t>(function)) continue;
      std::string name;
      file.seekg(static_cast<std::streamoff>(sections[section.sh_link].sh_offset + symbol.st_name));
      std::getline(file, name, '\0');
      return name;
    }
  }
  return {};
}

FaultOrigin origin_of(const siginfo_t& fault) {
  if (fault.si_code <= 0) return FaultOrigin::sent;
  return fault.si_code == SI_KERNEL ? FaultOrigin::no_address : FaultOrigin::address;
}

}  // namespace firstdiff::platform
