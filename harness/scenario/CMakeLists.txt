harness_library(scenario SOURCES builtin history op_json scenario PUBLIC core)
