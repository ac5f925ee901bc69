find_package(HDF5 REQUIRED COMPONENTS C)
find_package(CLI11 REQUIRED)
find_package(Threads REQUIRED)

# A library for one subfolder. Sources are named without folder or suffix.
function(harness_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  list(TRANSFORM arg_SOURCES REPLACE "(.+)" "${name}/\\1.cpp")
  firstdiff_library(${name} SOURCES ${arg_SOURCES} PUBLIC ${arg_PUBLIC}
    PRIVATE ${arg_PRIVATE} fmt::fmt nlohmann_json::nlohmann_json)
endfunction()

harness_library(scenario SOURCES builtin history op_json scenario PUBLIC core PRIVATE reference)
# A program or module may name another build of HDF5 in its property HDF5_TARGET.
set(hdf5 $<IF:$<BOOL:$<TARGET_PROPERTY:HDF5_TARGET>>,$<TARGET_PROPERTY:HDF5_TARGET>,HDF5::HDF5>)
harness_library(trace
  SOURCES cause conventions dump_files dump_folder dump_layout dump_mapping
    hdf5 hdf5_reader hdf5_writer precision staged_file trace
  PUBLIC scenario PRIVATE ${hdf5})
harness_library(report SOURCES json report terminal waiver PUBLIC trace)
harness_library(runner SOURCES channel in_process launcher process recorder worker PUBLIC trace)
harness_library(judge SOURCES bias declared evidence impact judge noise replay score window PUBLIC reference report)
harness_library(diagnose
  SOURCES diagnose norm_rivals position_rivals row_rivals state_rivals survey suspects trial value_rivals
  PUBLIC judge)
harness_library(jobs SOURCES check model_source reach repeat run selftest shrink
  PUBLIC report runner PRIVATE diagnose models)

add_executable(firstdiff-worker runner/worker_main.cpp)
target_link_libraries(firstdiff-worker PRIVATE runner nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(firstdiff-worker PRIVATE LINKER:--as-needed)
set_target_properties(firstdiff-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${FIRSTDIFF_PLUGIN_DIR})

harness_library(cli SOURCES arguments command_line commands jobs list options prompt
  PUBLIC jobs PRIVATE models CLI11::CLI11)
target_compile_definitions(cli PRIVATE FIRSTDIFF_VERSION="${PROJECT_VERSION}")

add_executable(firstdiff cli/main.cpp)
target_link_libraries(firstdiff PRIVATE cli)
add_dependencies(firstdiff firstdiff-worker)
add_subdirectory(adapters)
