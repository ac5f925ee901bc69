# A library for one subfolder. Sources are named without their suffix.
function(harness_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  list(TRANSFORM arg_SOURCES APPEND .cpp)
  firstdiff_library(${name} SOURCES ${arg_SOURCES} PUBLIC ${arg_PUBLIC}
    PRIVATE ${arg_PRIVATE} fmt::fmt nlohmann_json::nlohmann_json)
endfunction()

foreach(part scenario trace result report runner judge diagnose compare jobs cli adapters)
  add_subdirectory(${part})
endforeach()
