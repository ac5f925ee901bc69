// firstdiff-worker PLUGIN: holds one engine, so that a crash or a hang costs the harness nothing.
#include <dlfcn.h>

#include <cstddef>
#include <cstdio>

#include "harness/runner/serve.h"

namespace firstdiff {
namespace {

const fd_plugin& load_plugin(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) fail_request(FD_UNAVAILABLE, dlerror());
  const auto entry = reinterpret_cast<decltype(&firstdiff_plugin)>(dlsym(library, "firstdiff_plugin"));
  const fd_plugin* plugin = entry ? entry() : nullptr;
  if (!plugin)
    fail_request(FD_BAD_INPUT, path + ": not an engine plugin: it does not export firstdiff_plugin");
  if (plugin->abi_version != FD_ABI_VERSION) {
    fail_request(FD_BAD_INPUT, path + ": ABI version " + std::to_string(plugin->abi_version) +
                                   " is not known to this release");
  }
  if (plugin->size < offsetof(fd_plugin, faults) + sizeof(plugin->faults) || !plugin->create ||
      !plugin->apply || !plugin->info || !plugin->last_error) {
    fail_request(FD_BAD_INPUT, path + ": its fd_plugin lacks a required field");
  }
  return *plugin;
}

}  // namespace
}  // namespace firstdiff

int main(int argc, char** argv) {
  using namespace firstdiff;
  if (argc != 2) {
    std::fputs("firstdiff starts this program itself\n", stderr);
    return 2;
  }
  start_worker();
  serve(load_plugin(argv[1]));
  end_worker();
}
