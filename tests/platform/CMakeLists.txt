function(add_system_headers_test name)
  add_test(NAME Platform.${name} COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DEXEMPT=${ARGV1}"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/system_headers.cmake)
endfunction()

# The public C headers must stand alone, and the emulator's traps and fenced mappings are its own.
add_system_headers_test(NoOtherFolderUsesTheSystem "^(core/platform|core/abi|optimized/sim)/")
add_system_headers_test(AUseOfTheSystemIsFound "^(core/abi|optimized/sim)/")
set_tests_properties(Platform.AUseOfTheSystemIsFound PROPERTIES
  PASS_REGULAR_EXPRESSION "core/platform/process.cpp: #include <unistd.h>")

# As if those two libraries were not installed.
add_test(NAME Platform.OneMessageNamesAllThatIsMissing
  COMMAND ${CMAKE_COMMAND} -S ${PROJECT_SOURCE_DIR} -B ${CMAKE_CURRENT_BINARY_DIR}/lacking -G ${CMAKE_GENERATOR}
    -DCMAKE_DISABLE_FIND_PACKAGE_HDF5=ON -DCMAKE_DISABLE_FIND_PACKAGE_Eigen3=ON)
set_tests_properties(Platform.OneMessageNamesAllThatIsMissing PROPERTIES
  PASS_REGULAR_EXPRESSION "without: HDF5, Eigen[.].*apt-get install libhdf5-dev libeigen3-dev\n")
