find_package(OpenMP REQUIRED COMPONENTS CXX)

set(fuzz ${PROJECT_SOURCE_DIR}/fuzz)
firstdiff_test(files_test
  SOURCES capture_test.cpp damage_test.cpp kill_test.cpp property_test.cpp unknown_model_test.cpp written_test.cpp
    ../cli/cli.cpp ../core/edit.cpp ${fuzz}/seeds.cpp ${fuzz}/targets.cpp
  PRIVATE compare jobs nlohmann_json::nlohmann_json HDF5::HDF5 OpenMP::OpenMP_CXX)
add_dependencies(files_test product)
