# Puts the licences of the libraries that a wheel holds among its metadata. They come from the packages that it
# was built with, in Debian, Fedora and its kin, or Homebrew. A library with none stops the build.

# HDF5 brings libaec, for its szip filter.
list(APPEND FIRSTDIFF_LIBRARIES libaec)
set(FIRSTDIFF_PACKAGES_libaec libaec0 libaec)
# Fedora keeps xxHash's licence with its library.
list(APPEND FIRSTDIFF_PACKAGES_xxHash xxhash-libs)
set(licences ${SKBUILD_METADATA_DIR}/licenses)

foreach(library IN LISTS FIRSTDIFF_LIBRARIES)
  set(patterns "")
  foreach(package IN LISTS FIRSTDIFF_PACKAGES_${library})
    list(APPEND patterns /usr/share/doc/${package}/copyright /usr/share/licenses/${package}/*)
    foreach(brew /opt/homebrew /usr/local)
      list(APPEND patterns ${brew}/opt/${package}/LICENSE* ${brew}/opt/${package}/COPYING*)
    endforeach()
  endforeach()
  if(library STREQUAL "Boost")
    # Debian's package of that name only depends on the real one. Fedora has the text in each library's.
    set(patterns /usr/share/doc/libboost-context${Boost_VERSION_MAJOR}.${Boost_VERSION_MINOR}-dev/copyright
      /usr/share/licenses/boost-context/*)
  endif()
  file(GLOB found LIST_DIRECTORIES false ${patterns})
  # Homebrew leaves out Boost's, which need not go with machine code.
  if(NOT found AND NOT (APPLE AND library STREQUAL "Boost"))
    message(FATAL_ERROR "The licence of ${library} was not found, in any of: ${patterns}")
  endif()
  foreach(file IN LISTS found)
    cmake_path(GET file FILENAME name)
    file(REAL_PATH ${file} file)
    install(FILES ${file} DESTINATION ${licences}/${library} RENAME ${name} COMPONENT python)
    # Debian's files refer to the common licences, and do not repeat them.
    file(READ ${file} text)
    string(REGEX MATCHALL "/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]" common "${text}")
    foreach(file IN LISTS common)
      cmake_path(GET file FILENAME name)
      file(REAL_PATH ${file} file)
      install(FILES ${file} DESTINATION ${licences}/${library} RENAME ${name} COMPONENT python OPTIONAL)
    endforeach()
  endforeach()
endforeach()

# pybind11 comes from pip, with its licence in its own metadata.
file(GLOB found ${pybind11_DIR}/../../../../pybind11-*.dist-info/licenses/LICENSE)
if(NOT found)
  message(FATAL_ERROR "The licence of pybind11 was not found beside ${pybind11_DIR}")
endif()
install(FILES ${found} DESTINATION ${licences}/pybind11 COMPONENT python)
