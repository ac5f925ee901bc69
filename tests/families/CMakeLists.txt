firstdiff_test(families_test
  SOURCES ../core/edit.cpp attention_test.cpp causes_test.cpp coarse_taps_test.cpp families_test.cpp inventory_test.cpp layers_test.cpp loader_test.cpp long_test.cpp rig.cpp routing_test.cpp saved_files_test.cpp sliding_test.cpp
  PRIVATE jobs judge reference models nlohmann_json::nlohmann_json)
add_dependencies(families_test product)
