firstdiff_test(report_test SOURCES measure_test.cpp postable_test.cpp PRIVATE report)
