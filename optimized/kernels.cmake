# The engine's kernels, in three units. The tests build the first two under the sanitizers as well.
set(folder ${CMAKE_CURRENT_LIST_DIR})

# The mixers' kernels for head sizes 64, 128 and 256.
set(sources attend_step attend_tiles carry_state delta_chunks mamba2_chunks rwkv6_chunks rwkv7_chunks scan_step)
list(TRANSFORM sources REPLACE ".+" "${folder}/tuned/\\0.cu")
firstdiff_join_kernels(tuned_kernels tuned ${sources})

# Those that read and write several values at once.
set(sources add_terms argmax conv few_rows gather matmul matvec ring rms_norm rope swiglu tiled_products token_shift)
list(TRANSFORM sources REPLACE ".+" "${folder}/kernels/\\0.cu")
firstdiff_join_kernels(packed_kernels packed ${sources})

set(sources attention cache copy delta_scan experts head_products mamba1_scan mamba2_scan rwkv6_scan rwkv7 window)
list(TRANSFORM sources REPLACE ".+" "${folder}/kernels/\\0.cu")
firstdiff_join_kernels(general_kernels general ${folder}/gpu/device.cu ${sources})
