// The PyTorch reference: Python traces a model into graphs, which reference/traced/ evaluates.
#pragma once

#include "python/native/job.h"
#include "reference/reference.h"

namespace firstdiff::python {

// For Python::open_source. `host` is a firstdiff._host.Host.
std::shared_ptr<const Reference> open_traced(py::handle host, ModelFacts facts, bool trust_remote_code);

void bind_graphs(py::module_& module);

}  // namespace firstdiff::python
