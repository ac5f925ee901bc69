find_package(Threads REQUIRED)

if(APPLE)
  set(system macos)
else()
  set(system linux)
endif()
firstdiff_library(platform
  SOURCES files.cpp machine.cpp mapped_file.cpp process.cpp signals.cpp terminal.cpp ${system}.cpp
  PUBLIC Threads::Threads
  PRIVATE ${CMAKE_DL_LIBS})
