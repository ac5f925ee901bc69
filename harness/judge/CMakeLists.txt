harness_library(judge
  SOURCES appends bias case delta_chunk evidence free_run heap impact judge lane noise pooled product_noise
    quantiser replay routing score sliding spread ties window
  PUBLIC reference result)
# Its loops vectorise only if a comparison may be turned into a select.
target_compile_options(judge PRIVATE -fno-trapping-math)
