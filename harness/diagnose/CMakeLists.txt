harness_library(diagnose
  SOURCES diagnose norm_rivals position_rivals row_rivals state_rivals survey suspects trial undeclared value_rivals
  PUBLIC judge)
