// Weights are mapped, not copied. If their file changes during a job, the engine and the judge may each see
// other values, and if it is cut short, reading it raises SIGBUS.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/interrupt.h"
#include "core/platform/signals.h"

namespace firstdiff {

// While it lives, the lost part of a mapped file reads as zeros, and the next poll_interrupt throws.
class ModelWatch {
 public:
  explicit ModelWatch(
      const std::vector<std::string>& models);  // names that are no file or folder are skipped
  ModelWatch(const ModelWatch&) = delete;
  ModelWatch& operator=(const ModelWatch&) = delete;

  // Throws InputError if a model's file has changed, or any mapped file was cut short.
  void confirm() const;

 private:
  using Stamp = std::pair<uintmax_t, std::filesystem::file_time_type>;
  static Stamp stamp_of(const std::filesystem::path& file);

  std::map<std::filesystem::path, Stamp> stamps_;
  platform::LostPages lost_pages_;
  InterruptScope polled_;
};

}  // namespace firstdiff
