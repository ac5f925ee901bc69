harness_library(scenario SOURCES builtin history long op_json scenario PUBLIC core)
