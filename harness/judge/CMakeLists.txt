harness_library(judge SOURCES bias declared evidence impact judge noise replay score window PUBLIC reference report)
