harness_library(compare
  SOURCES alignment diff name_diff paired storage_error tally weight_bound weight_folds weight_mistake weight_survey weights weights_text
  PUBLIC report PRIVATE reference)
