harness_library(jobs SOURCES check check_ranks command_text focus layouts model_source model_watch rank_blame reach
  record repeat replicas requests result_folder rotary run selftest shrink waiving
  PUBLIC compare reference report runner PRIVATE diagnose models)
