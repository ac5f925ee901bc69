# The mixers' kernels for head sizes 64, 128 and 256. Paths are relative to optimized/.
set(tuned_kernels
  tuned/attend_step.cu tuned/attend_tiles.cu
  tuned/carry_state.cu tuned/delta_chunks.cu tuned/rwkv6_chunks.cu tuned/scan_step.cu)
