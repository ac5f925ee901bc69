harness_library(report SOURCES files json measure report terminal waiver PUBLIC trace)
