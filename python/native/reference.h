// The C++ side of firstdiff._reference.
#pragma once

#include <memory>

#include "python/native/job.h"
#include "reference/reference.h"

namespace firstdiff::python {

// `blocks` is a firstdiff._reference.Reference. The vocabulary is taken from the schema's logits. Needs the
// GIL, and throws InputError for a schema that cannot be judged.
std::shared_ptr<const Reference> adapt_reference(py::object blocks, ModelFacts facts);

// Adds Pass and Segment.
void bind_pass(py::module_& module);

}  // namespace firstdiff::python
