harness_library(judge
  SOURCES appends bias case declared delta_chunk evidence free_run heap impact judge lane noise replay routing score spread window
  PUBLIC reference report)
# Its loops vectorise only if a comparison may be turned into a select.
target_compile_options(judge PRIVATE -fno-trapping-math)
