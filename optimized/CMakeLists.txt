add_subdirectory(sim)
include(kernels.cmake)

# Makes library `<name>_cuda-sim`, and with nvcc also `<name>_cuda`, each with a plugin named for its build and
# PLUGIN_SUFFIX. HOST sources include no CUDA header, so both builds share their objects.
function(firstdiff_cuda_engine name)
  cmake_parse_arguments(arg "" "BASE;PLUGIN;PLUGIN_SUFFIX" "HOST;KERNELS" ${ARGN})
  add_library(${name}_host OBJECT ${arg_HOST})
  target_link_libraries(${name}_host PRIVATE core)

  set(builds cuda-sim)
  if(FIRSTDIFF_CUDA)
    list(APPEND builds cuda)
  endif()
  foreach(build IN LISTS builds)
    set(library ${name}_${build})
    firstdiff_library(${library} SOURCES ${arg_KERNELS} $<TARGET_OBJECTS:${name}_host> PUBLIC core PRIVATE reference)
    if(arg_BASE)
      target_link_libraries(${library} PUBLIC ${arg_BASE}_${build})
    endif()
    if(build STREQUAL "cuda")
      target_link_libraries(${library} PUBLIC CUDA::cublas CUDA::cudart_static)
    else()
      firstdiff_emulate(${library})
    endif()
    firstdiff_plugin(${build}${arg_PLUGIN_SUFFIX} SOURCES ${arg_PLUGIN} PRIVATE ${library})
  endforeach()
endfunction()

firstdiff_cuda_engine(engine
  PLUGIN plugin.cpp
  HOST
    engine.cpp passes.cpp sequences.cpp switches.cpp
    generate/loop.cpp generate/prefix_cache.cpp
    memory/repack.cpp memory/state_store.cpp memory/weights.cpp memory/workspace.cpp
    plan/attention.cpp plan/builder.cpp plan/forward.cpp plan/fuse.cpp plan/gated_delta_net.cpp plan/latent_attention.cpp
    plan/lookahead.cpp
    plan/mamba1.cpp plan/mamba2.cpp plan/mlp.cpp plan/plan.cpp plan/refusals.cpp plan/rwkv6.cpp plan/rwkv7.cpp plan/short_conv.cpp
  KERNELS ${tuned_kernels} ${packed_kernels} ${general_kernels})
