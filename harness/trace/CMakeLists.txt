find_package(ZLIB REQUIRED)

# A program or module may name another build of HDF5 in its property HDF5_TARGET.
set(hdf5 $<IF:$<BOOL:$<TARGET_PROPERTY:HDF5_TARGET>>,$<TARGET_PROPERTY:HDF5_TARGET>,HDF5::HDF5>)
harness_library(trace
  SOURCES cause conventions dump_files dump_folder dump_layout dump_mapping
    guard hdf5 hdf5_header hdf5_reader hdf5_rows hdf5_source hdf5_survey hdf5_writer
    open_trace precision run_json staged_file trace
  PUBLIC scenario PRIVATE ${hdf5} ZLIB::ZLIB)
