harness_library(judge
  SOURCES appends attention_noise bias case delta_chunk evidence free_run handover heap impact judge lane noise pooled product_noise
    quantiser replay ring routing score selection sliding spread ties window
  PUBLIC reference result)
# Its loops vectorise only if a comparison may be turned into a select, and a root need not set errno.
target_compile_options(judge PRIVATE -fno-trapping-math -fno-math-errno)
