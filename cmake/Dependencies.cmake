# Finds all that the build needs, so that one message can name everything that is missing and how to get it.
# Include it before any language is enabled.

include(CheckLanguage)
set(missing "")
set(FIRSTDIFF_LIBRARIES "")

# The last three arguments are the lists of its packages in Debian, in Fedora and in Homebrew.
function(firstdiff_need what found apt dnf brew)
  if(NOT found)
    set(missing ${missing} "${what}" PARENT_SCOPE)
    foreach(manager apt dnf brew)
      set(missing_${manager} ${missing_${manager}} ${${manager}} PARENT_SCOPE)
    endforeach()
  endif()
endfunction()

# A library whose code goes into firstdiff, so that a wheel must carry its licence: see Licences.cmake.
macro(firstdiff_need_library name found apt dnf brew)
  firstdiff_need(${name} "${found}" "${apt}" "${dnf}" "${brew}")
  list(APPEND FIRSTDIFF_LIBRARIES ${name})
  set(FIRSTDIFF_PACKAGES_${name} ${apt} ${dnf} ${brew})
endmacro()

check_language(C)
check_language(CXX)
if(CMAKE_C_COMPILER AND CMAKE_CXX_COMPILER)
  enable_language(C CXX)
  find_package(HDF5 1.10.7 QUIET COMPONENTS C)
  find_package(ZLIB QUIET)
  find_package(fmt 8 QUIET)
  find_package(nlohmann_json 3.10 QUIET)
  find_package(CLI11 2 QUIET)
  find_package(Eigen3 QUIET NO_MODULE) # Asked for 3.4, it would refuse 5.
  if(Eigen3_VERSION VERSION_LESS 3.4)
    set(Eigen3_FOUND NO)
  endif()
  find_package(Boost CONFIG QUIET COMPONENTS context)
  find_path(XXHASH_INCLUDE_DIR xxhash.h)
  if(FIRSTDIFF_PYTHON)
    find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
  endif()
else()
  # Without a compiler no library can be tried, so all are listed.
  unset(CMAKE_C_COMPILER CACHE)
  unset(CMAKE_CXX_COMPILER CACHE)
  firstdiff_need("a C++20 compiler" NO g++ gcc-c++ "")
endif()

firstdiff_need_library(HDF5 "${HDF5_FOUND}" libhdf5-dev hdf5-devel hdf5)
firstdiff_need_library(zlib "${ZLIB_FOUND}" zlib1g-dev zlib-devel zlib)
firstdiff_need_library(fmt "${fmt_FOUND}" libfmt-dev fmt-devel fmt)
firstdiff_need_library(nlohmann-json "${nlohmann_json_FOUND}" nlohmann-json3-dev json-devel nlohmann-json)
firstdiff_need_library(CLI11 "${CLI11_FOUND}" libcli11-dev cli11-devel cli11)
firstdiff_need_library(Eigen "${Eigen3_FOUND}" libeigen3-dev eigen3-devel eigen)
firstdiff_need_library(Boost "${Boost_FOUND}" libboost-context-dev boost-devel boost)
firstdiff_need_library(xxHash "${XXHASH_INCLUDE_DIR}" libxxhash-dev xxhash-devel xxhash)
if(FIRSTDIFF_PYTHON)
  firstdiff_need("Python's headers" "${Python_FOUND}" python3-dev python3-devel python)
endif()

if(missing)
  list(JOIN missing ", " missing)
  foreach(manager apt dnf brew)
    list(JOIN missing_${manager} " " missing_${manager})
  endforeach()
  message(FATAL_ERROR
    "firstdiff cannot be built here without: ${missing}. A wheel needs none of these. To build, install them:\n"
    "  Debian, Ubuntu:  sudo apt-get install ${missing_apt}\n"
    "  Fedora:          sudo dnf install ${missing_dnf}\n"
    "  macOS:           xcode-select --install; brew install ${missing_brew}\n")
endif()
