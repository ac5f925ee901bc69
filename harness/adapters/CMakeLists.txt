set(FIRSTDIFF_LLAMA "" CACHE PATH
  "Build the llama.cpp engine against this install prefix, source checkout or build folder")
if(NOT FIRSTDIFF_LLAMA)
  return()
endif()

# A build folder has the libraries, and knows which checkout has the headers.
set(llama_source ${FIRSTDIFF_LLAMA})
if(EXISTS ${FIRSTDIFF_LLAMA}/CMakeCache.txt)
  load_cache(${FIRSTDIFF_LLAMA} READ_WITH_PREFIX llama_ CMAKE_HOME_DIRECTORY)
  set(llama_source ${llama_CMAKE_HOME_DIRECTORY})
endif()

# Nothing is cached or taken from the system: the engine must be the very build that the user named.
set(llama_includes "")
foreach(header llama.h ggml.h)
  unset(found)
  find_path(found ${header} PATHS ${llama_source} PATH_SUFFIXES include ggml/include NO_DEFAULT_PATH NO_CACHE)
  if(NOT found)
    message(FATAL_ERROR "${llama_source} has no ${header}. Name llama.cpp's install prefix, checkout or build folder.")
  endif()
  list(APPEND llama_includes ${found})
endforeach()

set(llama_libraries "")
foreach(name llama ggml ggml-base)
  set(library lib${name}${CMAKE_SHARED_LIBRARY_SUFFIX})
  unset(found)
  find_file(found ${library} PATHS ${FIRSTDIFF_LLAMA} PATH_SUFFIXES lib lib64 bin build/bin NO_DEFAULT_PATH NO_CACHE)
  if(NOT found)
    message(FATAL_ERROR "${FIRSTDIFF_LLAMA} has no ${library}. Build llama.cpp first, with -DBUILD_SHARED_LIBS=ON.")
  endif()
  list(APPEND llama_libraries ${found})
endforeach()
cmake_path(GET found PARENT_PATH llama_library_dir)

firstdiff_plugin(llama.cpp
  SOURCES
    llama/arithmetic.cpp llama/caches.cpp llama/engine.cpp llama/gpu.cpp llama/graph.cpp llama/guest.cpp
    llama/kernels.cpp llama/placement.cpp llama/probe.cpp llama/reader.cpp llama/saved_state.cpp
    llama/session.cpp llama/settings.cpp llama/taps.cpp llama/types.cpp
  PRIVATE core reference ${llama_libraries})
target_include_directories(plugin_llama.cpp SYSTEM PRIVATE ${llama_includes})
target_compile_definitions(plugin_llama.cpp PRIVATE FIRSTDIFF_LLAMA_LIBRARY_DIR="${llama_library_dir}")
# One search path serves the built plugin and the installed one. CMake's own would warn of a prefix's zlib.
set_target_properties(plugin_llama.cpp PROPERTIES SKIP_BUILD_RPATH ON)
# It is an RPATH, which also serves the libraries' own dependencies: `cmake --install` leaves them no path.
target_link_options(plugin_llama.cpp PRIVATE
  $<$<PLATFORM_ID:Linux>:LINKER:--disable-new-dtags> LINKER:-rpath,${llama_library_dir})
