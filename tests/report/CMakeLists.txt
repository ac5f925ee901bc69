firstdiff_test(report_test SOURCES measure_test.cpp PRIVATE report)
