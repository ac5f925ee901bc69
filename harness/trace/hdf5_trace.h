// The trace file. docs/formats.md describes its layout.
#pragma once

#include "harness/trace/trace.h"

namespace firstdiff {

// The file appears under its name only when `finish` succeeds, and replaces nothing but a trace of
// firstdiff's. The table must outlive the sink.
std::unique_ptr<TraceSink> create_hdf5_trace(const std::filesystem::path& path, const Schema& table);

// Changes the file in place, so it is only for a trace that is still staged.
void rewrite_hdf5_header(const std::filesystem::path& path, const TraceHeader& header);

// Nothing unless the file is a trace as firstdiff writes them, with a right checksum. It reads no tensor.
// Throws InputError if the guard cannot run.
std::optional<TraceHeader> own_trace_header(const std::filesystem::path& path);
inline bool is_own_trace(const std::filesystem::path& path) { return own_trace_header(path).has_value(); }

// What a file takes for its header, and for one tensor name that is added `times` times with `rows` new rows
// in all.
int64_t hdf5_header_bytes(int64_t events, int64_t tokens);
int64_t hdf5_tensor_bytes(int64_t times, int64_t rows, int64_t row_bytes);

// HDF5 can crash or spin on a damaged file, so the program firstdiff-guard opens the file, unless it is
// `trusted`.
std::unique_ptr<Trace> open_hdf5_trace(const std::filesystem::path& path, bool trusted = false);
Opening start_opening_hdf5_trace(const std::filesystem::path& path);

// The guard is in ../lib/firstdiff from the running program, unless a host names another folder before it
// opens any trace.
void set_guard_folder(const std::filesystem::path& folder);

}  // namespace firstdiff
