harness_library(report SOURCES files json measure moment report terminal waiver PUBLIC trace)
