target_sources(core PRIVATE
  bind.cpp bind_rwkv6.cpp family.cpp gguf_spec.cpp hf_spec.cpp load.cpp settings.cpp weights.cpp)
