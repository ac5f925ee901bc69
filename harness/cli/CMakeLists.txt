harness_library(cli SOURCES arguments command_line commands console list
  PUBLIC jobs PRIVATE models CLI11::CLI11)
target_compile_definitions(cli PRIVATE FIRSTDIFF_VERSION="${PROJECT_VERSION}")

# A library of its own, so that a new commit links only the program and the Python module again.
find_package(Git QUIET)
set(commit "")
if(GIT_FOUND AND EXISTS ${PROJECT_SOURCE_DIR}/.git)
  set(git ${GIT_EXECUTABLE} -C ${PROJECT_SOURCE_DIR})
  execute_process(COMMAND ${git} rev-parse --short=10 HEAD OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  execute_process(COMMAND ${git} rev-parse --absolute-git-dir OUTPUT_VARIABLE git_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(EXISTS "${git_dir}/logs/HEAD")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${git_dir}/logs/HEAD)
  endif()
endif()
file(CONFIGURE OUTPUT commit.cpp
  CONTENT "namespace firstdiff::cli { extern const char* const kCommit = \"${commit}\"; }\n")
add_library(commit STATIC ${CMAKE_CURRENT_BINARY_DIR}/commit.cpp)

add_executable(firstdiff main.cpp)
target_link_libraries(firstdiff PRIVATE cli commit)
add_dependencies(firstdiff firstdiff-guard firstdiff-worker)
