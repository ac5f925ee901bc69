target_sources(core PRIVATE
  gguf.cpp gguf_parts.cpp hf_folder.cpp npy.cpp safetensors.cpp safetensors_writer.cpp
  stored_array.cpp zip.cpp)
