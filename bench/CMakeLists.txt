find_package(benchmark REQUIRED)

add_each_subdirectory()
