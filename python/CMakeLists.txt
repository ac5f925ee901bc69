# The extension module, and the install component `python`: all that the wheel holds beside its Python sources.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 2.12 CONFIG REQUIRED)

# HDF5 is linked in and hidden, so that the module needs none on the system and cannot clash with h5py's.
find_package(HDF5 REQUIRED COMPONENTS C)
list(GET HDF5_C_LIBRARIES 0 shared_hdf5)
cmake_path(GET shared_hdf5 PARENT_PATH hdf5_dir)
find_library(FIRSTDIFF_STATIC_HDF5 libhdf5.a HINTS ${hdf5_dir} REQUIRED)
add_library(static_hdf5 INTERFACE)
target_link_libraries(static_hdf5 INTERFACE ${FIRSTDIFF_STATIC_HDF5})
foreach(filter sz aec z)
  find_library(FIRSTDIFF_STATIC_${filter} lib${filter}.a HINTS ${hdf5_dir})
  if(FIRSTDIFF_STATIC_${filter})
    target_link_libraries(static_hdf5 INTERFACE ${FIRSTDIFF_STATIC_${filter}})
  elseif(HDF5_C_LIBRARIES MATCHES "/lib${filter}[.]so")
    message(FATAL_ERROR "HDF5 uses lib${filter}, and there is no lib${filter}.a")
  endif()
endforeach()

Python_add_library(python_module MODULE WITH_SOABI
  native/host.cpp native/job.cpp native/module.cpp native/reference.cpp native/stdio_copies.c)
firstdiff_optimise_lightly(python_module)
target_compile_definitions(python_module PRIVATE FIRSTDIFF_VERSION="${PROJECT_VERSION}")
target_link_libraries(python_module PRIVATE cli pybind11::module fmt::fmt nlohmann_json::nlohmann_json)
target_link_options(python_module PRIVATE LINKER:--exclude-libs,ALL,--wrap=stdout,--wrap=stderr)
set_target_properties(python_module PROPERTIES
  OUTPUT_NAME _native HDF5_TARGET static_hdf5 INSTALL_RPATH $ORIGIN/lib)

set(programs firstdiff-worker)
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
