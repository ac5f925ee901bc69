// How C++ runs on behalf of Python, and calls back into it.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>

#include "core/interrupt.h"

namespace firstdiff::python {

namespace py = pybind11;

// A Python exception on its way through the harness, which catches std::exception as an engine's failure.
struct Unwinding {
  py::error_already_set error;
};

// While it lives, the GIL is released, Ctrl-C is heeded, and no other thread uses HDF5. Jobs may nest.
class Job {
 public:
  Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

 private:
  py::gil_scoped_release released_;
  InterruptScope interruptible_;
};

// While it lives, a Job on this thread throws. It is for code that the judge's threads call, where a Job
// would wait for ever for the one that is running.
class NoJobs {
 public:
  NoJobs();
  NoJobs(const NoJobs&) = delete;
  NoJobs& operator=(const NoJobs&) = delete;
  ~NoJobs();
};

// Destroys an object that uses HDF5 once no job is running, without waiting for that.
void retire(std::shared_ptr<void> object);

// Calls Python from inside a Job.
template <class Call>
auto with_python(Call call) {
  const py::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const py::error_already_set& error) {
    throw Unwinding{error};
  }
}

// For messages and reports, which may quote a file name that is not UTF-8.
py::str text(const std::string& bytes);

}  // namespace firstdiff::python
