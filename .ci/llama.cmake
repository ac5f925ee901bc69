# .ci/llama includes this in llama.cpp's own project, to compile nearly all of libllama as one unit. That
# takes a fraction of the time. The sources left out define a name that another one defines too.
function(compile_as_one_unit)
  get_target_property(sources llama SOURCES)
  list(TRANSFORM sources PREPEND ${CMAKE_SOURCE_DIR}/src/ REGEX "^[^/]")
  set_source_files_properties(${sources} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF)
  list(FILTER sources INCLUDE REGEX "/(llama-kv-cache-dsv4|deepseek4|modern-bert)\\.cpp$")
  set_source_files_properties(${sources} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set_target_properties(llama PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()
cmake_language(DEFER CALL compile_as_one_unit)
