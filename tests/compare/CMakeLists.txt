firstdiff_test(compare_test SOURCES diff_test.cpp weights_test.cpp PRIVATE compare models)
