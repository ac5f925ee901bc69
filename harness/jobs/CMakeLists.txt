harness_library(jobs SOURCES check model_source model_watch reach record repeat result_folder run selftest shrink waiving
  PUBLIC reference report runner PRIVATE diagnose models)
