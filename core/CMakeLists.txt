find_package(ZLIB REQUIRED)

firstdiff_library(core
  SOURCES
    decode.cpp dtype.cpp encode.cpp interrupt.cpp json.cpp plugin.cpp stage.cpp suggest.cpp temp_dir.cpp tensor.cpp text.cpp
    formats/gguf.cpp formats/hf_folder.cpp formats/mapped_file.cpp formats/safetensors.cpp
    formats/npy.cpp formats/safetensors_writer.cpp formats/stored_array.cpp formats/zip.cpp
    loader/bind.cpp loader/bind_rwkv6.cpp loader/family.cpp loader/gguf_spec.cpp loader/hf_spec.cpp
    loader/load.cpp loader/settings.cpp loader/weights.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE ZLIB::ZLIB)

# These loops run over every weight. They vectorise only if a comparison may be turned into a select.
set_source_files_properties(decode.cpp encode.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
