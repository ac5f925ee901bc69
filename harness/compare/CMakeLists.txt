harness_library(compare
  SOURCES alignment diff name_diff paired tally weight_bound weight_mistake weights weights_text
  PUBLIC report PRIVATE reference)
