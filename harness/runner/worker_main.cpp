// firstdiff-worker PLUGIN: holds one engine, so that a crash or a hang costs the harness nothing.
#include <cstddef>
#include <cstdio>
#include <stdexcept>

#include "core/platform/process.h"
#include "harness/runner/serve.h"

namespace firstdiff {
namespace {

const fd_plugin& load_plugin(const std::string& path) {
  decltype(&firstdiff_plugin) entry = nullptr;
  try {
    entry = reinterpret_cast<decltype(entry)>(platform::load_symbol(path, "firstdiff_plugin"));
  } catch (const std::runtime_error& error) {
    fail_request(FD_UNAVAILABLE, error.what());
  }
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
