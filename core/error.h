#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>

namespace firstdiff {

// A file, option or value from the user is wrong. The message is one line.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  InputError(const std::filesystem::path& file, const std::string& cause)
      : std::runtime_error(file.string() + ": " + cause) {}
};

// A sound checkpoint has a family or a setting that the built-in reference does not implement.
class UnsupportedModel : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace firstdiff
