firstdiff_library(core
  SOURCES
    decode.cpp dtype.cpp encode.cpp interrupt.cpp json.cpp number_format.cpp plugin.cpp
    quantised/blocks.cpp quantised/quantisation.cpp quantised/scaled.cpp
    stage.cpp schema.cpp suggest.cpp temp_dir.cpp tensor.cpp text.cpp
  PUBLIC platform fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE ZLIB::ZLIB)
add_subdirectory(platform)
add_subdirectory(formats)
add_subdirectory(model)

# These loops run over every weight. They vectorise only if a comparison may be turned into a select.
set_source_files_properties(decode.cpp encode.cpp quantised/blocks.cpp quantised/scaled.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
