#include <cstring>

#include "core/error.h"
#include "harness/trace/hdf5_rows.h"
#include "harness/trace/hdf5_trace.h"
#include "harness/trace/staged_file.h"

namespace firstdiff {
namespace {

using hdf5::check;
using hdf5::Id;
using hdf5::RowWriter;

// So that the same run gives the same bytes.
Id without_times(hid_t kind) {
  Id properties(H5Pcreate(kind));
  check(H5Pset_obj_track_times(properties, false));
  return properties;
}

// The format of HDF5 1.10 is the first in which all the metadata has checksums.
Id checksummed_access() {
  Id access(H5Pcreate(H5P_FILE_ACCESS));
  check(H5Pset_fapl_sec2(access));  // whatever HDF5_DRIVER says
  check(H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110));
  return access;
}

Id create_file(const std::filesystem::path& path) {
  Id file(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, without_times(H5P_FILE_CREATE), checksummed_access()));
  hdf5::keep_from_children(file);
  return file;
}

// All that is written under one tensor name.
class Group {
 public:
  Group(hid_t file, const StageInfo& stage, DType first_dtype)
      : file_(file),
        stage_(stage),
        first_dtype_(first_dtype),
        index_(file, name_of(stage.id) + "/index", Id(H5Tcopy(H5T_STD_I64LE)), {hdf5::kRunColumns},
               [](hid_t dataset) {
                 hdf5::write_text(dataset, "columns", "event seq rows first count offset dtype");
               }) {
    check(H5Gclose(check(H5Gcreate2(file, name_of(stage.id).c_str(), H5P_DEFAULT,
                                    without_times(H5P_GROUP_CREATE), H5P_DEFAULT))));
  }

  void add(const TensorKey& key, const TensorView& value) {
    RowWriter& values = values_of(value.dtype);
    const int64_t rows = element_count(value.shape) / stage_.width();
    const int64_t row_bytes = byte_size(value.dtype, stage_.width());
    Tensor& last = last_states_[key.seq];
    const int64_t known = last.dtype == value.dtype ? std::ssize(last.bytes) / row_bytes : 0;
    const auto changed = [&](int64_t row) {
      return row >= known ||
             std::memcmp(&last.bytes[row * row_bytes], &value.bytes[row * row_bytes], row_bytes) != 0;
    };
    const auto add_run = [&](int64_t first, int64_t count) {
      const hdf5::Run run{
          key.event, key.seq, rows, first, count, values.rows(), static_cast<int64_t>(value.dtype)};
      index_.append(std::as_bytes(std::span(&run, 1)));
      const auto bytes = value.bytes.subspan(first * row_bytes, count * row_bytes);
      values.append(bytes);
      if (stage_.is_state()) std::ranges::copy(bytes, last.bytes.begin() + first * row_bytes);
    };

    last.dtype = value.dtype;
    if (stage_.is_state()) last.bytes.resize(rows * row_bytes);
    const int64_t runs_before = index_.rows();
    for (int64_t first = 0, end = 0; first < rows; first = ++end) {
      while (end < rows && changed(end)) ++end;
      if (end > first) add_run(first, end - first);
    }
    if (index_.rows() == runs_before) add_run(0, 0);  // it says that the tensor was seen
  }

  void finish() {
    for (auto& [dtype, values] : values_) values.finish();
    index_.finish();
  }

 private:
  RowWriter& values_of(DType dtype) {
    if (const auto found = values_.find(dtype); found != values_.end()) return found->second;
    const auto describe = [this, dtype](hid_t dataset) {
      hdf5::write_texts(dataset, "DIMENSION_LABELS", {stage_.axes.begin(), stage_.axes.end()});
      hdf5::write_text(dataset, "dtype", std::string(info(dtype).name));
    };
    const std::string name = name_of(stage_.id) + "/" + hdf5::values_name(dtype, first_dtype_);
    return values_.try_emplace(dtype, file_, name, hdf5::float_type(dtype), stage_.row, describe)
        .first->second;
  }

  hid_t file_;
  const StageInfo stage_;  // a copy, since the schema of an unknown model grows
  DType first_dtype_;
  RowWriter index_;
  std::map<DType, RowWriter> values_;
  std::map<int, Tensor> last_states_;  // by sequence
};

class Hdf5Writer : public TraceSink {
 public:
  Hdf5Writer(const std::filesystem::path& path, const Schema& table)
      : table_(table), staged_(path, is_own_trace), file_(create_file(staged_.path())) {}

  // Closing writes, and on a full disk HDF5 would fail to and keep the file open, with all its space.
  ~Hdf5Writer() override {
    std::error_code ignored;
    std::filesystem::resize_file(staged_.path(), 0, ignored);
  }

  void add(const TensorKey& key, const TensorView& value) override {
    writing([&] {
      groups_.try_emplace(key.id, file_, table_.at(key.id), value.dtype).first->second.add(key, value);
    });
  }

  void finish(const TraceHeader& header) override {
    writing([&] {
      for (auto& [id, group] : groups_) group.finish();
      hdf5::write_header(file_, header);
      check(H5Fflush(file_, H5F_SCOPE_LOCAL));
      check(H5Fclose(file_.release()));
    });
    staged_.commit();
  }

 private:
  template <class Work>
  void writing(Work work) {
    const auto lock = hdf5::lock_library();
    try {
      work();
    } catch (const hdf5::Error& error) {
      throw InputError(staged_.target(), std::string("cannot be written: ") + error.what());
    }
  }

  const Schema& table_;
  StagedFile staged_;
  Id file_;
  std::map<TensorId, Group> groups_;
};

}  // namespace

int64_t hdf5_header_bytes(int64_t events, int64_t tokens) { return 8000 + 70 * events + 7 * tokens; }

int64_t hdf5_tensor_bytes(int64_t times, int64_t rows, int64_t row_bytes) {
  constexpr int64_t kMetadataBytes = 1700;  // of a group and two datasets, as measured
  return times == 0 ? 0
                    : kMetadataBytes + RowWriter::bytes_for(times, sizeof(hdf5::Run)) +
                          RowWriter::bytes_for(rows, row_bytes);
}

std::unique_ptr<TraceSink> create_hdf5_trace(const std::filesystem::path& path, const Schema& table) {
  const auto lock = hdf5::lock_library();
  try {
    return std::make_unique<Hdf5Writer>(path, table);
  } catch (const hdf5::Error& error) {
    throw InputError(path, std::string("cannot be written: ") + error.what());
  }
}

void rewrite_hdf5_header(const std::filesystem::path& path, const TraceHeader& header) {
  const auto lock = hdf5::lock_library();
  try {
    Id file(H5Fopen(path.c_str(), H5F_ACC_RDWR, checksummed_access()));
    for (const auto& [name, text] : hdf5::read_attributes(file, path)) check(H5Adelete(file, name.c_str()));
    check(H5Adelete(file, "format"));
    hdf5::write_header(file, header);
    check(H5Fflush(file, H5F_SCOPE_LOCAL));
    check(H5Fclose(file.release()));
  } catch (const hdf5::Error& error) {
    throw InputError(path, std::string("cannot be written: ") + error.what());
  }
}

}  // namespace firstdiff
