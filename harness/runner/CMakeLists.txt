harness_library(runner SOURCES capture channel in_process launcher observed_types recorder serve trace_size worker
  PUBLIC trace)
# The worker must get these alone, or it would need HDF5.
set_source_files_properties(channel.cpp serve.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(firstdiff-worker worker_main.cpp)
target_link_libraries(firstdiff-worker PRIVATE runner)
target_link_options(firstdiff-worker PRIVATE LINKER:$<IF:$<PLATFORM_ID:Darwin>,-dead_strip_dylibs,--as-needed>)
set_target_properties(firstdiff-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${FIRSTDIFF_PLUGIN_DIR})
