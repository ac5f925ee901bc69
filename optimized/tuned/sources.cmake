# The mixers' kernels for head sizes 64, 128 and 256. Paths are relative to optimized/.
set(tuned_kernels)
