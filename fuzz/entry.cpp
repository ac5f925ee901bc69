// libFuzzer's entry points. FIRSTDIFF_FUZZ names the target, and the seeds go into FIRSTDIFF_CORPUS.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "core/platform/mapped_file.h"
#include "core/temp_dir.h"
#include "fuzz/targets.h"
#include "tests/support/support.h"

namespace firstdiff {

// In place of mapped_file.cpp. ASan sees a read past the end of a block of the heap, but not of a mapping, so
// only the weights, which are slow to copy, are mapped.
constexpr size_t kLargestCopy = 1 << 16;

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (error) throw InputError(path, "cannot open: " + error.message());
  const int file = open(path.c_str(), O_RDONLY);
  data_ = size_ > kLargestCopy ? mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0) : std::malloc(size_);
  if (data_ == MAP_FAILED || (size_ <= kLargestCopy && read(file, data_, size_) < 0)) std::abort();
  close(file);
}

MappedFile::~MappedFile() {
  if (size_ > kLargestCopy) {
    munmap(data_, size_);
  } else {
    std::free(data_);
  }
}

namespace {

const fuzz::Target& chosen_target() {
  const char* name = std::getenv("FIRSTDIFF_FUZZ");
  const auto found = std::ranges::find(fuzz::targets(), name ? name : "", &fuzz::Target::name);
  if (found == fuzz::targets().end()) throw std::invalid_argument("FIRSTDIFF_FUZZ must name a target");
  return *found;
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  const char* corpus = std::getenv("FIRSTDIFF_CORPUS");
  if (!corpus) return 0;
  int number = 0;
  for (const std::string& seed : chosen_target().seeds())
    test::write_file(std::filesystem::path(corpus) / ("seed-" + std::to_string(number++)), seed);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const fuzz::Target& target = chosen_target();
  static const TempDir scratch;
  try {
    target.read({reinterpret_cast<const char*>(data), size}, scratch.path());
  } catch (const InputError&) {  // a refusal is a right answer
  }
  return 0;
}

}  // namespace firstdiff
