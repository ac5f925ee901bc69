# nvcc, for the `cuda` engine. A language must be enabled above every folder that uses it.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  # `native` fails without a GPU. Later cards compile the PTX of 90.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

set(cuda_flags -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-Wno-subobject-linkage -Xptxas=-warn-spills)
if(FIRSTDIFF_WERROR)
  list(APPEND cuda_flags -Werror=all-warnings -Xptxas=-Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
