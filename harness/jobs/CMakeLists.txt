harness_library(jobs SOURCES check command_text model_source model_watch reach record repeat requests result_folder
  run selftest shrink waiving
  PUBLIC compare reference report runner PRIVATE diagnose models)
