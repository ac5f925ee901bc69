harness_library(jobs SOURCES check check_ranks command_text focus layouts merge merge_state model_source model_watch
  part_costs parts prompt rank_blame reach record repeat replicas requests result_folder rotary run selftest shrink waiving
  PUBLIC compare reference report runner PRIVATE diagnose models)
target_include_directories(jobs SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(jobs PRIVATE FIRSTDIFF_VERSION="${PROJECT_VERSION}")
