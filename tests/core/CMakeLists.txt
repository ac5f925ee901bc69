firstdiff_test(core_test
  SOURCES edit.cpp engine_test.cpp formats_test.cpp gguf_blocks_test.cpp model_test.cpp
    quantised_folder_test.cpp refusal_test.cpp values_test.cpp
  PRIVATE core reference)
