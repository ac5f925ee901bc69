harness_library(diagnose
  SOURCES diagnose formula_rivals operand_rivals padding preview rival rotation_rivals search stretch subtle sum_rivals
    weight_rivals misreadings norm_rivals other_weights position_rivals quantised_rivals row_rivals state_rivals survey suspects trial
    undeclared undeclared_quantisation value_rivals
  PUBLIC judge)
