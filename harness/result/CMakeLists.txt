harness_library(result SOURCES logit_shift measure moment part report waiver PUBLIC trace)
set_source_files_properties(measure.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
