harness_library(jobs SOURCES check model_source model_watch reach record repeat result_folder run selftest shrink waiving
  PUBLIC report runner PRIVATE diagnose models)
