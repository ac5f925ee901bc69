harness_library(report
  SOURCES files html json layers markdown part_text postable terminal wording xml PUBLIC result)

set(page ${CMAKE_CURRENT_SOURCE_DIR}/page)
set(scripts data.js dom.js colours.js map.js tensor.js main.js)
list(TRANSFORM scripts PREPEND ${page}/ OUTPUT_VARIABLE script_files)
list(JOIN scripts "," scripts)
add_custom_command(OUTPUT page.cpp
  COMMAND ${CMAKE_COMMAND} -DPAGE=${page} -DSCRIPTS=${scripts} -DOUTPUT=page.cpp -P ${page}/embed.cmake
  DEPENDS ${page}/embed.cmake ${page}/report.html ${page}/report.css ${script_files} VERBATIM)
target_sources(report PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page.cpp)
