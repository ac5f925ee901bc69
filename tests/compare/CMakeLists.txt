firstdiff_test(compare_test SOURCES ../core/edit.cpp diff_test.cpp quantised_test.cpp weights_test.cpp PRIVATE compare models)
