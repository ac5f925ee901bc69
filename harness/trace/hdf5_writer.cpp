#include <cstring>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/hdf5.h"
#include "harness/trace/hdf5_trace.h"
#include "harness/trace/staged_file.h"

namespace firstdiff {
namespace {

using hdf5::check;
using hdf5::Id;

// A write costs tens of microseconds whatever its size, so rows are gathered first.
constexpr size_t kFlushBytes = 1 << 17;

struct Values {
  std::vector<std::byte> pending;
  int64_t rows = 0;  // written and pending
  int64_t written = 0;
  bool created = false;
};

struct Series {
  std::vector<hdf5::Run> runs;
  std::map<DType, Values> values;
  std::map<int, Tensor> last_state;  // by sequence
};

class Hdf5Writer : public TraceSink {
 public:
  Hdf5Writer(const std::filesystem::path& path, const StageTable& table)
      : table_(table),
        staged_(path),
        file_(H5Fcreate(staged_.path().c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT)) {}

  void add(const TensorKey& key, const TensorView& value) override {
    writing([&] { append(key, value); });
  }

  void finish(const TraceHeader& header) override {
    writing([&] {
      for (auto& [id, series] : series_) {
        for (auto& [dtype, values] : series.values) flush(table_.at(id), dtype, true);
        write_index(id, series.runs);
      }
      write_header(header);
      check(H5Fclose(file_.release()));
    });
    staged_.commit();
  }

 private:
  template <class Work>
  void writing(Work work) {
    try {
      work();
    } catch (const hdf5::Error& error) {
      throw InputError(staged_.target(), std::string("cannot be written: ") + error.what());
    }
  }

  void append(const TensorKey& key, const TensorView& value) {
    const StageInfo& stage = table_.at(key.id);
    if (!series_.contains(key.id))
      Id(H5Gcreate2(file_, name_of(key.id).c_str(), H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
    Series& series = series_[key.id];
    Values& values = series.values[value.dtype];
    const int64_t rows = element_count(value.shape) / stage.width();
    const int64_t row_bytes = byte_size(value.dtype, stage.width());
    const Tensor& last = series.last_state[key.seq];
    const auto unchanged = [&](int64_t row) {
      return last.dtype == value.dtype && (row + 1) * row_bytes <= std::ssize(last.bytes) &&
             std::memcmp(&last.bytes[row * row_bytes], &value.bytes[row * row_bytes], row_bytes) == 0;
    };

    // The first run may be empty: it says that the tensor was seen.
    series.runs.push_back({key.event, key.seq, rows, 0, 0, values.rows, static_cast<int64_t>(value.dtype)});
    for (int64_t row = 0; row < rows; ++row) {
      if (unchanged(row)) continue;
      hdf5::Run run = series.runs.back();
      if (run.count > 0 && run.first + run.count != row) {
        run.count = 0;
        run.offset = values.rows;
        series.runs.push_back(run);
      }
      if (series.runs.back().count++ == 0) series.runs.back().first = row;
      const auto bytes = value.bytes.subspan(row * row_bytes, row_bytes);
      values.pending.insert(values.pending.end(), bytes.begin(), bytes.end());
      ++values.rows;
    }
    if (stage.is_state()) series.last_state[key.seq] = Tensor::copy_of(value);
    if (values.pending.size() >= kFlushBytes) flush(stage, value.dtype, false);
  }

  // A dataset that is written all at once needs no chunks.
  Id create(const StageInfo& stage, const std::string& name, DType dtype, const std::vector<hsize_t>& extent,
            bool whole) {
    const Id properties(H5Pcreate(H5P_DATASET_CREATE));
    std::vector<hsize_t> limit = extent, chunk = extent;
    if (!whole) {
      limit[0] = H5S_UNLIMITED;
      chunk[0] = std::max<hsize_t>(1, kFlushBytes / 2 / byte_size(dtype, stage.width()));
      check(H5Pset_chunk(properties, static_cast<int>(chunk.size()), chunk.data()));
    }
    Id dataset(H5Dcreate2(file_, name.c_str(), hdf5::float_type(dtype), hdf5::space(extent, limit.data()),
                          H5P_DEFAULT, properties, H5P_DEFAULT));
    hdf5::write_texts(dataset, "DIMENSION_LABELS", {stage.axes.begin(), stage.axes.end()});
    hdf5::write_text(dataset, "dtype", std::string(info(dtype).name));
    return dataset;
  }

  void flush(const StageInfo& stage, DType dtype, bool last) {
    Series& series = series_.at(stage.id);
    Values& values = series.values.at(dtype);
    const std::string name =
        name_of(stage.id) + "/" + hdf5::values_name(dtype, static_cast<DType>(series.runs[0].dtype));
    std::vector<hsize_t> extent(stage.row.begin(), stage.row.end());
    extent.insert(extent.begin(), values.rows);

    Id dataset = values.created ? Id(H5Dopen2(file_, name.c_str(), H5P_DEFAULT))
                                : create(stage, name, dtype, extent, last);
    if (values.created) check(H5Dset_extent(dataset, extent.data()));
    if (values.rows > values.written) {
      const auto [in_file, in_memory] =
          hdf5::select_rows(dataset, values.written, values.rows - values.written);
      check(
          H5Dwrite(dataset, hdf5::float_type(dtype), in_memory, in_file, H5P_DEFAULT, values.pending.data()));
    }
    check(H5Dclose(dataset.release()));  // cached rows are written now
    values = {.rows = values.rows, .written = values.rows, .created = true};
  }

  void write_index(TensorId id, const std::vector<hdf5::Run>& runs) {
    Id index(H5Dcreate2(file_, (name_of(id) + "/index").c_str(), H5T_STD_I64LE,
                        hdf5::space({runs.size(), hdf5::kRunColumns}), H5P_DEFAULT, H5P_DEFAULT,
                        H5P_DEFAULT));
    check(H5Dwrite(index, H5T_NATIVE_INT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, runs.data()));
    hdf5::write_text(index, "columns", "event seq rows first count offset dtype");
    check(H5Dclose(index.release()));
  }

  void write_header(const TraceHeader& header) {
    nlohmann::json events = nlohmann::json::array();
    for (const Event& event : header.events) {
      events.push_back({{"step", event.step}, {"inner", event.inner}, {"did", event_to_json(event)}});
    }
    nlohmann::json run{{"conventions", header.conventions}, {"steps", header.steps}, {"events", events}};
    if (const auto& failure = header.failure) {
      run["failure"] = {{"step", failure->step},
                        {"seq", failure->seq},
                        {"cause", name_of(failure->cause)},
                        {"message", failure->message}};
    }
    hdf5::write_text(file_, "format", std::string(hdf5::kFormat));
    hdf5::write_text(file_, "engine", header.engine);
    hdf5::write_text(file_, "device", header.device);
    hdf5::write_text(file_, "kernels", header.kernels);
    hdf5::write_text(file_, "precision", header.precision.json_text());
    hdf5::write_text(file_, "fingerprint", header.fingerprint);
    hdf5::write_text(file_, "scenario", header.scenario);
    hdf5::write_text(file_, "run", run.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  }

  const StageTable& table_;
  StagedFile staged_;
  Id file_;
  std::map<TensorId, Series> series_;
};

}  // namespace

std::unique_ptr<TraceSink> create_hdf5_trace(const std::filesystem::path& path, const StageTable& table) {
  hdf5::quieten();
  try {
    return std::make_unique<Hdf5Writer>(path, table);
  } catch (const hdf5::Error& error) {
    throw InputError(path, std::string("cannot be written: ") + error.what());
  }
}

}  // namespace firstdiff
