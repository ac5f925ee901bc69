# The extension module, and the install component `python`: all that the wheel holds beside its Python sources.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 2.12 CONFIG REQUIRED)

# HDF5 is linked in and hidden, so that the module needs none on the system and cannot clash with h5py's.
if(NOT TARGET static_hdf5)
  message(FATAL_ERROR "The Python package needs libhdf5.a, and the archives of its filters: libsz.a, libaec.a and libz.a")
endif()

Python_add_library(python_module MODULE WITH_SOABI
  native/host.cpp native/job.cpp native/module.cpp native/quantised.cpp native/traced.cpp
  ../core/platform/stdio_copies.c)
firstdiff_optimise_lightly(python_module)
target_compile_definitions(python_module PRIVATE FIRSTDIFF_VERSION="${PROJECT_VERSION}")
target_link_libraries(python_module PRIVATE cli traced pybind11::module fmt::fmt nlohmann_json::nlohmann_json)
target_link_options(python_module PRIVATE LINKER:--exclude-libs,ALL,--wrap=stdout,--wrap=stderr)
set_target_properties(python_module PROPERTIES
  OUTPUT_NAME _native HDF5_TARGET static_hdf5 INSTALL_RPATH $ORIGIN/lib)

set(programs firstdiff-guard firstdiff-worker)
foreach(plugin reference cuda-sim cuda-sim-mutant cuda cuda-mutant llama.cpp)
  if(TARGET plugin_${plugin})
    list(APPEND programs plugin_${plugin})
  endif()
endforeach()
set_property(TARGET ${programs} APPEND PROPERTY INSTALL_RPATH $ORIGIN)
if(FIRSTDIFF_CUDA)
  set_property(TARGET plugin_cuda plugin_cuda-mutant APPEND PROPERTY INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()
add_custom_target(python_package)
add_dependencies(python_package python_module ${programs})

set(component COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS python_module DESTINATION firstdiff ${component})
install(TARGETS ${programs} DESTINATION firstdiff/lib ${component})

# Shared libraries that the user's machine may lack go along, under the names that the loader asks for.
find_package(Boost CONFIG REQUIRED COMPONENTS context)
foreach(library fmt::fmt Boost::context)
  get_target_property(file ${library} LOCATION)
  file(REAL_PATH ${file} file)
  execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${file} OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
  if(headers MATCHES "SONAME +([^\n]+)")
    install(FILES ${file} DESTINATION firstdiff/lib RENAME ${CMAKE_MATCH_1} ${component})
  endif()
endforeach()
