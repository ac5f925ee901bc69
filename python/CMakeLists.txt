# The extension module, and the install component `python`: all that the wheel holds beside its Python sources.

find_package(pybind11 2.12 CONFIG REQUIRED)

Python_add_library(python_module MODULE WITH_SOABI
  native/host.cpp native/job.cpp native/module.cpp native/quantised.cpp native/traced.cpp)
firstdiff_optimise_lightly(python_module)
target_compile_definitions(python_module PRIVATE FIRSTDIFF_VERSION="${PROJECT_VERSION}")
target_link_libraries(python_module PRIVATE cli commit traced pybind11::module fmt::fmt nlohmann_json::nlohmann_json)
set_target_properties(python_module PROPERTIES OUTPUT_NAME _native)

# Debian's shared HDF5 needs curl and thirty more libraries, which a wheel would have to carry. Its archive is
# linked in instead, and hidden, so that it cannot clash with h5py's.
if(TARGET static_hdf5 AND NOT APPLE)
  target_sources(python_module PRIVATE ../core/platform/stdio_copies.c)
  target_link_options(python_module PRIVATE LINKER:--exclude-libs,ALL,--wrap=stdout,--wrap=stderr)
  set_target_properties(python_module PROPERTIES HDF5_TARGET static_hdf5)
endif()

set(programs firstdiff-guard firstdiff-worker)
foreach(plugin reference cuda-sim cuda-sim-mutant cuda cuda-mutant llama.cpp)
  if(TARGET plugin_${plugin})
    list(APPEND programs plugin_${plugin})
  endif()
endforeach()
add_custom_target(python_package)
add_dependencies(python_package python_module ${programs})

# Shared libraries stay where they were found. For a wheel that is handed on, auditwheel or delocate copies them in.
set_target_properties(python_module ${programs} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

set(component COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS python_module DESTINATION firstdiff ${component})
install(TARGETS ${programs} DESTINATION firstdiff/lib ${component})
install(FILES ../core/abi/firstdiff_dump.h ../core/abi/firstdiff_engine.h DESTINATION firstdiff/include ${component})
if(FIRSTDIFF_LICENCES)
  include(../cmake/Licences.cmake)
endif()
