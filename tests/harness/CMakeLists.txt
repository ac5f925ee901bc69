firstdiff_test(harness_test SOURCES formats_test.cpp judge_test.cpp quick_search_test.cpp selftest_test.cpp shortcuts_test.cpp waiver_test.cpp
  PRIVATE jobs judge nlohmann_json::nlohmann_json HDF5::HDF5)
add_dependencies(harness_test product)
