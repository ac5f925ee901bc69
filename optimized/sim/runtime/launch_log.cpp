#include "optimized/sim/launch_log.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <link.h>

#include <boost/core/demangle.hpp>
#include <fstream>
#include <map>
#include <stdexcept>
#include <utility>

namespace firstdiff::sim {
namespace {

LaunchLog* live_log = nullptr;

template <class Entry>
std::vector<Entry> read_table(std::ifstream& file, size_t offset, size_t bytes) {
  std::vector<Entry> table(bytes / sizeof(Entry));
  file.seekg(static_cast<std::streamoff>(offset));
  file.read(reinterpret_cast<char*>(table.data()), static_cast<std::streamsize>(bytes));
  return table;
}

// Kernels are local symbols, which dladdr cannot name. A stripped file leaves only the address.
std::string find_symbol(const void* function) {
  Dl_info info{};
  link_map* object = nullptr;
  if (dladdr1(function, &info, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP) != 0) {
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
        return boost::core::demangle(name.c_str());
      }
    }
  }
  return fmt::format("{}", function);
}

}  // namespace

LaunchLog::LaunchLog(Mode mode) : mode_(mode) {
  if (live_log != nullptr) throw std::logic_error("there is already a launch log");
  live_log = this;
}

LaunchLog::~LaunchLog() { live_log = nullptr; }

std::vector<Launch> LaunchLog::take() { return std::exchange(launches_, {}); }

bool is_dry_run() { return live_log != nullptr && live_log->mode_ == LaunchLog::kDryRun; }

void log_launch(const void* kernel, Launch launch) {
  if (live_log == nullptr) return;
  static std::map<const void*, std::string> names{{nullptr, "cublasGemmEx"}};
  const auto [name, is_new] = names.try_emplace(kernel);
  if (is_new) name->second = find_symbol(kernel);
  launch.kernel = name->second;
  live_log->launches_.push_back(std::move(launch));
}

}  // namespace firstdiff::sim
