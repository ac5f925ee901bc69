# A program or module may name another build of HDF5 in its property HDF5_TARGET.
set(hdf5 $<IF:$<BOOL:$<TARGET_PROPERTY:HDF5_TARGET>>,$<TARGET_PROPERTY:HDF5_TARGET>,HDF5::HDF5>)
harness_library(trace
  SOURCES arranged cause conventions dump_arrays dump_files dump_folder dump_layout dump_mapping
    guard hdf5 hdf5_filters hdf5_header hdf5_reader hdf5_rows hdf5_series hdf5_survey hdf5_writer
    joined_trace open_trace own_layout precision ranges ranks reader run_json shares staged_file trace
  PUBLIC scenario PRIVATE ${hdf5} ZLIB::ZLIB)
target_include_directories(trace SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

# The shared HDF5 takes four times as long to start, as it loads curl and some thirty other libraries.
include(${PROJECT_SOURCE_DIR}/cmake/StaticHdf5.cmake)
add_executable(firstdiff-guard guard_main.cpp)
target_link_libraries(firstdiff-guard PRIVATE trace)
target_include_directories(firstdiff-guard SYSTEM PRIVATE ${HDF5_INCLUDE_DIRS})
set_target_properties(firstdiff-guard PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${FIRSTDIFF_PLUGIN_DIR})
if(TARGET static_hdf5)
  set_target_properties(firstdiff-guard PROPERTIES HDF5_TARGET static_hdf5)
endif()
