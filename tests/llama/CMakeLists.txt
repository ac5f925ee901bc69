firstdiff_test(llama_test
  SOURCES blocks_test.cpp codecs_test.cpp ggml_library.cpp gguf_file.cpp gpu_test.cpp llama_test.cpp
    quantised_test.cpp reading_test.cpp scales_test.cpp ${PROJECT_SOURCE_DIR}/harness/adapters/llama/gpu.cpp
  PRIVATE core ${CMAKE_DL_LIBS})
target_compile_definitions(llama_test PRIVATE FIRSTDIFF_LLAMA="${FIRSTDIFF_LLAMA}")
add_dependencies(llama_test firstdiff)
if(TARGET plugin_llama.cpp)
  add_library(llama_alterations MODULE alterations.cpp)
  target_include_directories(llama_alterations SYSTEM PRIVATE $<TARGET_PROPERTY:plugin_llama.cpp,INCLUDE_DIRECTORIES>)
  target_compile_definitions(llama_alterations PRIVATE PLUGIN="$<TARGET_FILE:plugin_llama.cpp>")
  set_target_properties(llama_alterations PROPERTIES
    CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_dependencies(llama_alterations plugin_llama.cpp)
  add_dependencies(llama_test llama_alterations)
endif()
