#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/text.h"
#include "harness/trace/guard.h"
#include "harness/trace/hdf5_rows.h"
#include "harness/trace/hdf5_trace.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;
using hdf5::check;
using hdf5::Id;
using hdf5::RowReader;
using hdf5::Run;

// The runs of one tensor name and one sequence, in the order of their events.
struct Series {
  std::vector<Run> runs;
  Shape row;
  DType first_dtype = DType::f32;

  std::span<const Run> of(int event) const {
    return {std::ranges::lower_bound(runs, event, {}, &Run::event),
            std::ranges::upper_bound(runs, event, {}, &Run::event)};
  }
  Shape shape(int64_t rows) const {
    Shape whole = row;
    whole.insert(whole.begin(), rows);
    return whole;
  }
  // The runs of one event describe one tensor, in the order of its rows.
  bool admits(const Run& run) const {
    if (runs.empty()) return true;
    const Run& last = runs.back();
    if (run.event != last.event) return run.event > last.event;
    return run.rows == last.rows && run.dtype == last.dtype && run.first >= last.first + last.count &&
           run.offset >= last.offset + last.count;
  }
};

// A state with some of its series' runs applied.
struct Cursor {
  size_t applied = 0;
  std::vector<std::byte> bytes;
};

std::vector<std::string> tensor_names(hid_t file) {
  std::vector<std::string> names;
  const auto add = [](hid_t, const char* name, const H5L_info_t*, void* out) -> herr_t {
    auto& all = *static_cast<std::vector<std::string>*>(out);
    all.emplace_back(name);
    return all.size() > limits::kTensors ? 1 : 0;
  };
  if (check(H5Literate(file, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, add, &names)) > 0)
    throw hdf5::Error(fmt::format("it has more than {} tensor names", limits::kTensors));
  return names;
}

class Hdf5Trace : public Trace {
 public:
  // With `trial`, this only tries the calls of HDF5 that the file could break, and keeps nothing.
  Hdf5Trace(fs::path path, const Progressed& trial)
      : path_(std::move(path)),
        file_(H5Fopen(path_.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT)),
        file_bytes_(fs::file_size(path_)),
        trial_(trial) {
    hdf5::Attributes attributes = hdf5::read_attributes(file_, path_);
    if (!trial_) header_ = hdf5::parse_header(std::move(attributes), path_);
    for (const std::string& name : tensor_names(file_)) read_index(name);
  }

  fs::path file(std::optional<int>) const override { return path_; }

  Tensor read(const TensorKey& key) const override {
    const Series& series = enter(key);
    const std::span<const Run> own = series.of(key.event);
    const auto dtype = static_cast<DType>(own[0].dtype);
    const auto is_whole = [](const Run& run) { return run.count == run.rows; };
    if (is_whole(own[0]))
      return Tensor::copy_of({dtype, series.shape(own[0].rows), stored(key.id, series, own.first(1))});

    Cursor& cursor = cursors_[{key.id, key.seq}];
    const size_t end = &own.back() + 1 - series.runs.data();
    if (cursor.applied > end) cursor = {};
    for (size_t i = cursor.applied; i < end; ++i) {  // whatever comes before a whole copy is moot
      if (is_whole(series.runs[i])) cursor.applied = i;
    }
    for (; cursor.applied < end; ++cursor.applied) {
      const Run& run = series.runs[cursor.applied];
      const int64_t row_bytes = byte_size(static_cast<DType>(run.dtype), element_count(series.row));
      cursor.bytes.resize(run.rows * row_bytes);
      std::ranges::copy(stored(key.id, series, {&run, 1}), cursor.bytes.begin() + run.first * row_bytes);
    }
    return {dtype, series.shape(own[0].rows), cursor.bytes};
  }

  std::vector<StoredRows> read_changes(const TensorKey& key) const override {
    const Series& series = enter(key);
    const std::span<const Run> own = series.of(key.event);
    const auto dtype = static_cast<DType>(own[0].dtype);
    const int64_t row_bytes = byte_size(dtype, element_count(series.row));
    const std::span<const std::byte> bytes = stored(key.id, series, own);
    std::vector<StoredRows> changes;
    for (const Run& run : own) {
      if (run.count == 0) continue;
      changes.push_back({run.first,
                         {dtype, series.shape(run.count),
                          bytes.subspan((run.offset - own[0].offset) * row_bytes, run.count * row_bytes)}});
    }
    return changes;
  }

 private:
  // Readers go layer by layer, so only one layer's buffers are kept.
  const Series& enter(const TensorKey& key) const {
    if (!has(key))
      throw std::out_of_range(fmt::format("the trace has no {} in event {}", name_of(key.id), key.event));
    if (std::exchange(layer_, key.id.layer) != key.id.layer) {
      cursors_.clear();
      readers_.clear();
    }
    return series_.at({key.id, key.seq});
  }

  RowReader open_values(TensorId id, DType dtype, DType first_dtype) const {
    return {file_, name_of(id), hdf5::values_name(dtype, first_dtype), hdf5::float_type(dtype)};
  }

  // The values from the first of these runs to the last, which belong to one event.
  std::span<const std::byte> stored(TensorId id, const Series& series, std::span<const Run> runs) const {
    const auto dtype = static_cast<DType>(runs[0].dtype);
    try {
      auto found = readers_.find({id, dtype});
      if (found == readers_.end())
        found = readers_.emplace(std::pair(id, dtype), open_values(id, dtype, series.first_dtype)).first;
      return found->second.read(runs[0].offset, runs.back().offset + runs.back().count - runs[0].offset);
    } catch (const hdf5::Error& error) {
      throw InputError(path_, fmt::format("{} cannot be read: {}", name_of(id), error.what()));
    }
  }

  void try_out(RowReader& reader) const {
    if (!trial_) return;
    trial_();
    reader.require_stored(file_bytes_);
    for (int64_t row = 0; !reader.is_direct() && row < reader.rows(); row += reader.block_rows()) {
      reader.read(row, 1);
      trial_();
    }
  }

  void read_index(const std::string& name) {
    const auto id = parse_tensor_name(name);
    if (!id || name_of(*id) != name) throw InputError(path_, "unknown tensor name " + quote(name));
    const auto require = [&](bool sound) {
      if (!sound) throw hdf5::Error(fmt::format("the index of {} is damaged", name));
    };
    RowReader index(file_, name, "index", Id(H5Tcopy(H5T_NATIVE_INT64)));
    require(index.row() == Shape{hdf5::kRunColumns} && index.rows() <= static_cast<int64_t>(file_bytes_));
    try_out(index);

    std::map<DType, RowReader> readers;
    std::optional<DType> first_dtype;
    for (int64_t i = 0; i < index.rows(); ++i) {
      Run run{};
      std::memcpy(&run, index.read(i, 1).data(), sizeof run);
      require(run.dtype >= 0 && run.dtype <= static_cast<int64_t>(DType::f64));
      const auto dtype = static_cast<DType>(run.dtype);
      if (!first_dtype) first_dtype = dtype;
      if (!readers.contains(dtype))
        try_out(readers.emplace(dtype, open_values(*id, dtype, *first_dtype)).first->second);
      const RowReader& values = readers.at(dtype);
      require(std::min({run.event, run.seq, run.first, run.count, run.offset}) >= 0 &&
              run.seq < History::kMaxSequences && run.rows <= values.rows() && run.first <= run.rows &&
              run.count <= run.rows - run.first && run.offset <= values.rows() - run.count);
      if (run.event >= std::ssize(header_.events)) continue;  // part of a step that did not end

      Series& series = series_[{*id, static_cast<int>(run.seq)}];
      if (series.runs.empty()) series = {{}, values.row(), *first_dtype};
      require(series.admits(run) && series.row == values.row());
      series.runs.push_back(run);
      shapes_[{static_cast<int>(run.event), static_cast<int>(run.seq), *id}] = series.shape(run.rows);
    }
  }

  fs::path path_;
  Id file_;
  uint64_t file_bytes_;
  Progressed trial_;
  std::map<std::pair<TensorId, int>, Series> series_;
  mutable int layer_ = kNoLayer;
  mutable std::map<std::pair<TensorId, int>, Cursor> cursors_;
  mutable std::map<std::pair<TensorId, DType>, RowReader> readers_;
};

constexpr const char* kNotWhole = "not a whole firstdiff trace: ";

std::unique_ptr<Trace> open_here(const fs::path& path, const Progressed& trial) {
  try {
    return std::make_unique<Hdf5Trace>(path, trial);
  } catch (const hdf5::Error& error) {
    throw InputError(path, kNotWhole + printable(error.what()));
  }
}

}  // namespace

std::unique_ptr<Trace> open_hdf5_trace(const fs::path& path, bool trusted) {
  constexpr double kSeconds = 0.6,
                   kSecondsPerByte = 1e-9;  // one call goes through a dataset's list of chunks
  constexpr size_t kBytes = 160 << 20;
  hdf5::quieten();
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  if (error) throw InputError(path, fs::exists(path, error) ? "not a regular file" : "no such file");
  if (!trusted) {
    const auto mishap = try_in_child(kSeconds + kSecondsPerByte * size, kBytes,
                                     [&](const Progressed& trial) { open_here(path, trial); });
    if (mishap && mishap->thrown) throw InputError(*mishap->thrown);
    if (mishap) throw InputError(path, std::string(kNotWhole) + "it is so damaged that HDF5 cannot read it");
  }
  return open_here(path, nullptr);
}

}  // namespace firstdiff
