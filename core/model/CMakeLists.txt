target_include_directories(core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

file(GLOB families CONFIGURE_DEPENDS families/*.cpp)
target_sources(core PRIVATE
  fingerprint.cpp inventory.cpp load.cpp loader.cpp refusals.cpp settings.cpp weights.cpp
  attention.cpp decoder.cpp experts.cpp latent_attention.cpp mlp.cpp rearranged.cpp rope.cpp scans.cpp ${families}
  gguf_scales.cpp quantised_folder.cpp quantised_module.cpp)
