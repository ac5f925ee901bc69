# Fails if a source of the product, unless its path matches EXEMPT, includes a header of the operating system
# or names one of its special files. Any header that ends in .h counts as the system's until it is listed here.
set(portable "(fmt|pybind11)/.*|cu(da|blas).*|ggml.*|llama.*|hdf5|xxhash|zlib|.*intrin|arm_neon|std(int|io|lib)")

set(found "")
foreach(folder core reference optimized fixtures harness python/native)
  file(GLOB_RECURSE sources RELATIVE ${ROOT} ${ROOT}/${folder}/*.[ch] ${ROOT}/${folder}/*.cpp
    ${ROOT}/${folder}/*.cu ${ROOT}/${folder}/*.cuh)
  list(FILTER sources EXCLUDE REGEX "${EXEMPT}")
  foreach(source IN LISTS sources)
    file(STRINGS ${ROOT}/${source} lines REGEX "^ *# *include *<(.*[.]h|csignal)>|\"/(proc|dev|sys)/")
    list(FILTER lines EXCLUDE REGEX "<(${portable})[.]h>")
    foreach(line IN LISTS lines)
      string(APPEND found "  ${source}: ${line}\n")
    endforeach()
  endforeach()
endforeach()
if(found)
  message(FATAL_ERROR "These belong behind a header of core/platform/:\n${found}")
endif()
