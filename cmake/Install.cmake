# `cmake --install`: the program, the two C headers, and a package for find_package(firstdiff).
# Everything is in the component `sdk`, which the Python wheel leaves out.

include(CMakePackageConfigHelpers)

add_library(headers INTERFACE)
target_include_directories(headers INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/core/abi> $<INSTALL_INTERFACE:include>)

# The folders are fixed, not those of GNUInstallDirs, since the program looks in ../lib/firstdiff.
set_target_properties(firstdiff PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS firstdiff headers EXPORT firstdiff RUNTIME DESTINATION bin COMPONENT sdk)
install(DIRECTORY ${FIRSTDIFF_PLUGIN_DIR}/ DESTINATION lib/firstdiff USE_SOURCE_PERMISSIONS COMPONENT sdk)
install(FILES core/abi/firstdiff_dump.h core/abi/firstdiff_engine.h DESTINATION include COMPONENT sdk)

install(EXPORT firstdiff NAMESPACE firstdiff:: FILE firstdiffConfig.cmake
  DESTINATION lib/cmake/firstdiff COMPONENT sdk)
# The formats and the ABI only grow, so any newer release will do.
write_basic_package_version_file(firstdiffConfigVersion.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(FILES ${PROJECT_BINARY_DIR}/firstdiffConfigVersion.cmake DESTINATION lib/cmake/firstdiff COMPONENT sdk)
