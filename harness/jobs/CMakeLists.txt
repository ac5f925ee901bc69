harness_library(jobs SOURCES check model_source reach repeat run selftest shrink
  PUBLIC report runner PRIVATE diagnose models)
