harness_library(diagnose
  SOURCES diagnose norm_rivals position_rivals row_rivals state_rivals survey suspects trial value_rivals
  PUBLIC judge)
