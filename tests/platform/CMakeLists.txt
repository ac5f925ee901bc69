function(add_system_headers_test name)
  add_test(NAME Platform.${name} COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DEXEMPT=${ARGV1}"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/system_headers.cmake)
endfunction()

# The public C headers must stand alone, and the emulator's traps and fenced mappings are its own.
add_system_headers_test(NoOtherFolderUsesTheSystem "^(core/platform|core/abi|optimized/sim)/")
add_system_headers_test(AUseOfTheSystemIsFound "^(core/abi|optimized/sim)/")
set_tests_properties(Platform.AUseOfTheSystemIsFound PROPERTIES
  PASS_REGULAR_EXPRESSION "core/platform/process.cpp: #include <unistd.h>")
