harness_library(compare
  SOURCES alignment diff name_diff paired stored_name tally weight_bound weight_mistake weights weights_text
  PUBLIC report PRIVATE reference)
