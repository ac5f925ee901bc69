#include "harness/jobs/model_watch.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "core/error.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

std::atomic<int> lost_pages = 0;
const uintptr_t kPageBytes = sysconf(_SC_PAGESIZE);

// No exception can leave a signal handler, so the read is allowed to go on, and its result is thrown away.
void supply_zeros(int signal, siginfo_t* fault, void*) {
  char* address = static_cast<char*>(fault->si_addr);
  char* page = address - reinterpret_cast<uintptr_t>(address) % kPageBytes;
  if (fault->si_code == BUS_ADRERR &&
      mmap(page, kPageBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
    ++lost_pages;
    return;
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

ModelWatch::Stamp ModelWatch::stamp_of(const fs::path& file) {
  std::error_code ignored;
  return {fs::file_size(file, ignored), fs::last_write_time(file, ignored)};
}

ModelWatch::ModelWatch(const std::vector<std::string>& models)
    : faults_before_(lost_pages), polled_([this] {
        if (lost_pages != faults_before_) confirm();
      }) {
  for (const std::string& model : models) {
    std::error_code error;
    if (fs::is_regular_file(model, error)) stamps_[model] = stamp_of(model);
    for (fs::directory_iterator at(model, error), end; !error && at != end; at.increment(error)) {
      const fs::path& file = at->path();
      if (file.extension() == ".safetensors" || file.extension() == ".gguf" ||
          file.filename() == "config.json")
        stamps_[file] = stamp_of(file);
    }
  }
  struct sigaction action {};
  action.sa_sigaction = supply_zeros;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &outer_);
}

ModelWatch::~ModelWatch() { sigaction(SIGBUS, &outer_, nullptr); }

void ModelWatch::confirm() const {
  constexpr const char* kAdvice =
      " while it was in use, so there is no verdict; try again when nothing is writing it";
  for (const auto& [file, stamp] : stamps_) {
    if (stamp_of(file) != stamp) throw InputError(file, std::string("it changed") + kAdvice);
  }
  if (lost_pages != faults_before_)
    throw InputError(std::string("a file of the model or the dump was cut short or became unreadable") +
                     kAdvice);
}

}  // namespace firstdiff
