// A guard that does what its argument says.
#include <csignal>
#include <ctime>
#include <fstream>
#include <stdexcept>

#include "harness/trace/guard.h"

int main(int, char** argv) {
  using namespace firstdiff;
  const std::string does = argv[1];
  if (does == "not start") return 127;
  return serve_as_guard(0.1, 1 << 26, [&](const Send& send) {
    if (does == "throw") throw std::runtime_error("why");
    if (does == "crash") std::raise(SIGSEGV);
    while (does == "loop" && std::clock() >= 0) continue;
    if (std::string room; does == "hoard") send(room.assign(size_t{1} << 28, 'x').substr(0, 1));
    std::ifstream input(platform::inherited_input());
    for (std::string line; does == "echo slowly" && std::getline(input, line); send(line)) {
      for (const auto start = std::clock(); std::clock() - start < CLOCKS_PER_SEC / 30;) continue;
    }
  });
}
