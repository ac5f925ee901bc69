find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
target_include_directories(core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

target_sources(core PRIVATE
  bind.cpp inventory.cpp family.cpp fingerprint.cpp gguf_spec.cpp hf_spec.cpp load.cpp settings.cpp weights.cpp
  attention.cpp delta_net.cpp granite.cpp lfm2.cpp mlp.cpp rwkv6.cpp rwkv7.cpp)
