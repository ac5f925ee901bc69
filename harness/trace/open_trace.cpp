#include "core/error.h"
#include "harness/trace/dump_folder.h"
#include "harness/trace/hdf5_trace.h"

namespace firstdiff {

void require_trace_at(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) throw InputError(path, "no such file or folder");
  if (!std::filesystem::is_directory(path) && path.filename() == "manifest.json")
    throw InputError(path, "this is one part of a dump; give the path of its folder");
}

Opening start_opening(const std::filesystem::path& path, const MappedModel& model) {
  require_trace_at(path);
  if (std::filesystem::is_directory(path)) return [path, model] { return open_dump_folder(path, model); };
  return start_opening_hdf5_trace(path);
}

Opening start_opening(const std::filesystem::path& path, const Schema* table) {
  return start_opening(path, MappedModel{table});
}

std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const Schema& table) {
  return start_opening(path, &table)();
}

std::unique_ptr<Trace> open_trace(const std::filesystem::path& path) {
  return start_opening(path, nullptr)();
}

}  // namespace firstdiff
