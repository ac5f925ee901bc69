harness_library(report SOURCES json report terminal waiver PUBLIC trace)
