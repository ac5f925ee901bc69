firstdiff_test(reference_test SOURCES oracle_test.cpp PRIVATE models reference)
