// The C++ side of firstdiff._host and firstdiff._bridge.
#pragma once

#include "harness/jobs/requests.h"
#include "python/native/job.h"

namespace firstdiff::python {

// `host` is a firstdiff._host.Host, which must outlive the result. Needs the GIL.
Host adapt_host(py::handle host);

// Adds EngineFailed, EngineInfo, Sink and serve.
void bind_engines(py::module_& module);

}  // namespace firstdiff::python
