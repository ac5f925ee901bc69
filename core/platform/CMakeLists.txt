find_package(Threads REQUIRED)

firstdiff_library(platform
  SOURCES files.cpp machine.cpp mapped_file.cpp process.cpp signals.cpp terminal.cpp
  PUBLIC Threads::Threads
  PRIVATE ${CMAKE_DL_LIBS})
