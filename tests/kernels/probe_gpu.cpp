#include "tests/kernels/probe.h"

namespace firstdiff::test {

std::string sanitizer() { return ""; }

struct Probe::State {};

Probe::Probe() = default;
Probe::~Probe() = default;
void Probe::expect_ran(const std::string& /*kernel*/, bool /*wanted*/) {}
void Probe::reverse_threads() {}

}  // namespace firstdiff::test
