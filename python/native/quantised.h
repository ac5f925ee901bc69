#pragma once

#include <pybind11/pybind11.h>

namespace firstdiff::python {

// QuantisedFolder, and the TensorView that it hands to a graph.
void bind_quantised(pybind11::module_& module);

}  // namespace firstdiff::python
