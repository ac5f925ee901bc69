// firstdiff-guard header|all NAME: has HDF5 read the trace that it inherits, which errors call NAME. HDF5 can
// crash or loop on a damaged file, and then only this process is lost.
#include <cstdio>

#include "harness/trace/hdf5_survey.h"

int main(int argc, char** argv) {
  using namespace firstdiff;
  if (argc != 3) {
    std::fputs("firstdiff starts this program itself\n", stderr);
    return 2;
  }
  constexpr double kSecondsForHeader = 2, kSecondsForCall = 0.6;
  constexpr double kSecondsPerByte = 1e-9;  // One call may go through a dataset's whole list of chunks.
  constexpr size_t kBytes = 160 << 20;
  const bool header = std::string_view(argv[1]) == "header";
  std::error_code unknown;
  const uintmax_t size = file_size(platform::inherited_input(), unknown);
  const double seconds =
      header ? kSecondsForHeader : kSecondsForCall + (unknown ? 0 : kSecondsPerByte * size);
  return serve_as_guard(seconds, kBytes, [&](const Send& send) {
    const platform::InputFile file(platform::inherited_input());
    hdf5::survey(file, argv[2], header ? hdf5::Scope::header : hdf5::Scope::all, send);
  });
}
