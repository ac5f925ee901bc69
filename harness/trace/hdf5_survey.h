// All that HDF5 has to say about a trace, as messages, so that a child process can do the asking.
#pragma once

#include "core/error.h"
#include "harness/trace/guard.h"
#include "harness/trace/hdf5_rows.h"

namespace firstdiff::hdf5 {

enum class Scope { header, all };

// Also tries every later call of HDF5 that the file could break. Throws InputError, which starts with
// `origin`.
void survey(const platform::InputFile& file, const std::string& origin, Scope scope, const Send& send);

// Takes the messages of a survey. For each tensor name, its values of a type come before any run of that
// type.
class SurveyListener {
 public:
  virtual ~SurveyListener() = default;
  void receive(std::string_view message);

 protected:
  virtual void attributes(Attributes all) = 0;
  virtual void name(const std::string& name) = 0;
  virtual void values(DType dtype, StoredLayout layout) = 0;
  virtual void run(const Run& run) = 0;

 private:
  Attributes attributes_;
  std::vector<int64_t> chunks_;
};

Error damaged_index(const std::string& name);
InputError not_a_trace(const std::string& origin, const Error& cause);

}  // namespace firstdiff::hdf5
