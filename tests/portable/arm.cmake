# The toolchain of tests/portable/arm.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_SYSROOT $ENV{FIRSTDIFF_ARM_SYSROOT})
set(llvm $ENV{FIRSTDIFF_ARM_LLVM})
set(CMAKE_C_COMPILER clang-${llvm})
set(CMAKE_CXX_COMPILER clang++-${llvm})
set(CMAKE_C_COMPILER_TARGET aarch64-linux-gnu)
set(CMAKE_CXX_COMPILER_TARGET aarch64-linux-gnu)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L ${CMAKE_SYSROOT})
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind LIBRARY INCLUDE PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()

# Debian's fmt is built for libstdc++, so its code is taken from its headers.
set(CMAKE_CXX_FLAGS_INIT "-stdlib++-isystem ${CMAKE_SYSROOT}/usr/lib/llvm-${llvm}/include/c++/v1 -DFMT_HEADER_ONLY")
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT
    "-fuse-ld=lld-${llvm} -stdlib=libc++ -Wno-unused-command-line-argument -Wl,--as-needed -L${CMAKE_SYSROOT}/usr/lib/llvm-${llvm}/lib")
endforeach()

# Otherwise FindHDF5 would ask this machine's h5cc.
set(HDF5_C_COMPILER_EXECUTABLE "" CACHE FILEPATH "")
list(APPEND CMAKE_INCLUDE_PATH /usr/include/hdf5/serial)
list(APPEND CMAKE_LIBRARY_PATH /usr/lib/aarch64-linux-gnu/hdf5/serial)
