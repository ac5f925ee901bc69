firstdiff_benchmark(harness_bench SOURCES long_contexts.cpp measured_process.cpp parts.cpp rates.cpp real_shapes.cpp
  workload.cpp
  PRIVATE jobs models nlohmann_json::nlohmann_json benchmark::benchmark_main)
target_compile_definitions(harness_bench PRIVATE
  FIRSTDIFF_PROGRAM="$<TARGET_FILE:firstdiff>" FIRSTDIFF_PEER_SCRIPT="${CMAKE_CURRENT_SOURCE_DIR}/transformers_peer.py")
