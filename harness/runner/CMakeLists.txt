harness_library(runner SOURCES capture channel in_process launcher process recorder trace_size worker PUBLIC trace)
# The worker must get the channel alone, or it would need HDF5.
set_source_files_properties(channel.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(firstdiff-worker worker_main.cpp)
target_link_libraries(firstdiff-worker PRIVATE runner nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(firstdiff-worker PRIVATE LINKER:--as-needed)
set_target_properties(firstdiff-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${FIRSTDIFF_PLUGIN_DIR})
