#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/error.h"
#include "core/interrupt.h"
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

  // Rows from `first` on, of `total`. The index hears of a tensor only when its last row has come.
  void add(const TensorKey& key, int64_t first, int64_t total, DType dtype,
           std::span<const std::byte> bytes) {
    RowWriter& values = values_of(dtype);
    const int64_t row_bytes = byte_size(dtype, stage_.width()), rows = std::ssize(bytes) / row_bytes;
    Sequence& own = sequences_[key.seq];
    // A reader takes the type of the index's first run for that of `values`.
    if (index_.rows() == 0 && dtype != first_dtype_)
      throw std::logic_error(name_of(key.id) + " changes its type before any tensor is whole");
    if (first == 0) {
      own.runs.clear();
      if (std::exchange(own.dtype, dtype) != dtype) own.hashes.clear();
    } else if (first != own.next_row || dtype != own.dtype) {
      throw std::logic_error("the rows of " + name_of(key.id) + " are written out of order");
    }
    const auto run_of = [&](int64_t row, int64_t count) {
      return hdf5::Run{key.event, key.seq, total, row, count, values.rows(), static_cast<int64_t>(dtype)};
    };
    const auto is_new = [&](int64_t row) {
      return !stage_.is_state() || own.note(first + row, bytes.subspan(row * row_bytes, row_bytes));
    };
    for (int64_t begin = 0, end = 0; begin < rows; begin = ++end) {
      while (end < rows && is_new(end)) ++end;
      if (end == begin) continue;
      own.extend(run_of(first + begin, end - begin));
      values.append(bytes.subspan(begin * row_bytes, (end - begin) * row_bytes));
    }
    own.next_row = first + rows;
    if (own.next_row < total) return;
    if (std::ssize(own.hashes) > total) own.hashes.resize(total);
    if (own.runs.empty()) own.runs.push_back(run_of(0, 0));  // it says that the tensor was seen
    index_.append(std::as_bytes(std::span(own.runs)));
  }

  void finish() {
    for (auto& [dtype, values] : values_) values.finish();
    index_.finish();
  }

 private:
  // What was last written for one sequence. A hash of each row of a state stands in for a copy, since the
  // caches of a long context may be larger than all else that the harness holds.
  struct Sequence {
    // Whether the row has changed.
    bool note(int64_t row, std::span<const std::byte> bytes) {
      const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
      if (row < std::ssize(hashes)) return XXH128_isEqual(std::exchange(hashes[row], hash), hash) == 0;
      hashes.push_back(hash);
      return true;
    }
    void extend(const hdf5::Run& run) {
      hdf5::Run* last = runs.empty() ? nullptr : &runs.back();
      if (last && last->first + last->count == run.first && last->offset + last->count == run.offset) {
        last->count += run.count;
      } else {
        runs.push_back(run);
      }
    }

    DType dtype = DType::f32;
    std::vector<XXH128_hash_t> hashes;
    std::vector<hdf5::Run> runs;
    int64_t next_row = 0;
  };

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
  std::map<int, Sequence> sequences_;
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
    add_rows(key, 0, element_count(value.shape) / table_.at(key.id).width(), value);
  }

  void add_rows(const TensorKey& key, int64_t first, int64_t total, const TensorView& rows) override {
    constexpr int64_t kBytesBetweenPolls = 4 << 20;
    const StageInfo& stage = table_.at(key.id);
    const int64_t row_bytes = byte_size(rows.dtype, stage.width());
    const int64_t at_once = std::max<int64_t>(1, kBytesBetweenPolls / row_bytes);
    const int64_t count = element_count(rows.shape) / stage.width();
    for (int64_t done = 0; done == 0 || done < count; done += at_once) {
      poll_interrupt();
      const auto bytes = rows.bytes.subspan(done * row_bytes, std::min(at_once, count - done) * row_bytes);
      writing([&] {
        Group& group = groups_.try_emplace(key.id, file_, stage, rows.dtype).first->second;
        group.add(key, first + done, total, rows.dtype, bytes);
      });
    }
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
