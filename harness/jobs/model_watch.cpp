#include "harness/jobs/model_watch.h"

#include "core/error.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

}  // namespace

ModelWatch::Stamp ModelWatch::stamp_of(const fs::path& file) {
  std::error_code ignored;
  return {fs::file_size(file, ignored), fs::last_write_time(file, ignored)};
}

ModelWatch::ModelWatch(const std::vector<std::string>& models)
    : polled_([this] {
        if (lost_pages_.any_was_read()) confirm();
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
}

void ModelWatch::confirm() const {
  constexpr const char* kAdvice =
      " while it was in use, so there is no verdict; try again when nothing is writing it";
  for (const auto& [file, stamp] : stamps_) {
    if (stamp_of(file) != stamp) throw InputError(file, std::string("it changed") + kAdvice);
  }
  if (lost_pages_.any_was_read())
    throw InputError(std::string("a file of the model or the dump was cut short or became unreadable") +
                     kAdvice);
}

}  // namespace firstdiff
