firstdiff_test(families_test SOURCES families_test.cpp inventory_test.cpp rig.cpp routing_test.cpp
  PRIVATE jobs judge reference models nlohmann_json::nlohmann_json)
