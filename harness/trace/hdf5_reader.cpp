#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/conventions.h"
#include "harness/trace/hdf5.h"
#include "harness/trace/hdf5_trace.h"

namespace firstdiff {
namespace {

using hdf5::check;
using hdf5::Id;
using hdf5::Run;

// The runs of one tensor name and one sequence, in the order of their events.
struct Series {
  std::vector<Run> runs;
  Shape row;
  DType first_dtype = DType::f32;
};

// A tensor with some of its series' runs applied.
struct Cursor {
  size_t applied = 0;
  Tensor tensor;
};

class Hdf5Trace : public Trace {
 public:
  explicit Hdf5Trace(std::filesystem::path path)
      : path_(std::move(path)), file_(H5Fopen(path_.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT)) {
    read_header();
    H5G_info_t root;
    check(H5Gget_info(file_, &root));
    for (hsize_t i = 0; i < root.nlinks; ++i) {
      std::array<char, 128> name{};
      check(H5Lget_name_by_idx(file_, ".", H5_INDEX_NAME, H5_ITER_INC, i, name.data(), name.size(),
                               H5P_DEFAULT));
      read_index(name.data());
    }
  }

  std::filesystem::path file(std::optional<int>) const override { return path_; }

  Tensor read(const TensorKey& key) const override {
    if (key.id.layer != cached_layer_) {  // readers go layer by layer
      cursors_.clear();
      datasets_.clear();
      cached_layer_ = key.id.layer;
    }
    const Series& series = series_.at({key.id, key.seq});
    const size_t begin =
        std::ranges::lower_bound(series.runs, key.event, {}, &Run::event) - series.runs.begin();
    const size_t end =
        std::ranges::upper_bound(series.runs, key.event, {}, &Run::event) - series.runs.begin();
    const bool whole = series.runs[begin].count == series.runs[begin].rows;
    Cursor alone{begin};
    Cursor& cursor = whole ? alone : cursors_[{key.id, key.seq}];
    if (cursor.applied > end) cursor = {};
    for (size_t i = cursor.applied; i < end; ++i) {  // whatever comes before a whole copy is moot
      if (series.runs[i].count == series.runs[i].rows) cursor.applied = i;
    }
    try {
      for (; cursor.applied < end; ++cursor.applied)
        apply(key.id, series, series.runs[cursor.applied], cursor.tensor);
    } catch (const hdf5::Error& error) {
      throw InputError(path_, fmt::format("{} cannot be read: {}", name_of(key.id), error.what()));
    }
    return whole ? std::move(alone.tensor) : cursor.tensor;
  }

 private:
  void read_header() {
    const std::string format = hdf5::read_text(file_, "format");
    if (format != hdf5::kFormat) {
      throw InputError(path_,
                       fmt::format("format '{}' is not known; this release reads {}", format, hdf5::kFormat));
    }
    const std::string origin = path_;
    header_.engine = hdf5::read_text(file_, "engine");
    header_.device = hdf5::read_text(file_, "device");
    header_.kernels = hdf5::read_text(file_, "kernels");
    header_.fingerprint = hdf5::read_text(file_, "fingerprint");
    header_.scenario = hdf5::read_text(file_, "scenario");
    header_.precision =
        Precision::parse(parse_json(hdf5::read_text(file_, "precision"), origin), origin + ": precision");
    const nlohmann::json run = parse_json(hdf5::read_text(file_, "run"), origin);
    header_.steps = count_at(run, "steps", origin);
    header_.conventions = conventions_at(run, origin);
    for (const auto& item : list_at(run, "events", origin)) {
      const int step = count_at(item, "step", origin);
      Event event =
          event_from_json(item.value("did", nlohmann::json()), fmt::format("{}: step {}", origin, step));
      event.step = step;
      event.inner = item.value("inner", nlohmann::json()) == true;
      header_.events.push_back(std::move(event));
    }
    if (run.contains("failure")) {
      const auto& failure = run["failure"];
      header_.failure = {count_at(failure, "step", origin), count_at(failure, "seq", origin),
                         parse_cause(text_at(failure, "cause", origin)).value_or(Cause::engine_error),
                         text_at(failure, "message", origin)};
    }
  }

  // Nothing is read from outside the file.
  Id open_dataset(const std::string& group, const std::string& name) const {
    const std::string path = group + "/" + name;
    for (const std::string& link : {group, path}) {
      H5L_info_t about;
      check(H5Lget_info(file_, link.c_str(), &about, H5P_DEFAULT));
      if (about.type != H5L_TYPE_HARD) throw hdf5::Error(link + " is a link");
    }
    Id dataset(H5Dopen2(file_, path.c_str(), H5P_DEFAULT));
    const Id properties(H5Dget_create_plist(dataset));
    if (H5Pget_layout(properties) == H5D_VIRTUAL || H5Pget_external_count(properties) != 0) {
      throw hdf5::Error(path + " is stored in another file");
    }
    return dataset;
  }

  void read_index(const std::string& name) {
    const auto id = parse_tensor_name(name);
    if (!id) throw InputError(path_, fmt::format("unknown tensor name '{}'", name));
    const hdf5::Error damaged(fmt::format("the index of {} is damaged", name));
    const Id index = open_dataset(name, "index");
    const auto extent = hdf5::extent_of(index);
    if (extent.size() != 2 || extent[1] != hdf5::kRunColumns || extent[0] > std::filesystem::file_size(path_))
      throw hdf5::Error(damaged);
    std::vector<Run> runs(extent[0]);
    check(H5Dread(index, H5T_NATIVE_INT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, runs.data()));

    std::map<int64_t, std::vector<hsize_t>> extents;  // by dtype
    for (const Run& run : runs) {
      if (run.dtype < 0 || run.dtype > static_cast<int64_t>(DType::f64)) throw hdf5::Error(damaged);
      const auto first_dtype = static_cast<DType>(runs[0].dtype);
      if (!extents.contains(run.dtype)) {
        extents[run.dtype] = hdf5::extent_of(
            open_dataset(name, hdf5::values_name(static_cast<DType>(run.dtype), first_dtype)));
      }
      const auto& values = extents[run.dtype];
      const auto stored = static_cast<int64_t>(values[0]);
      const bool inside = std::min({run.event, run.seq, run.first, run.count, run.offset}) >= 0 &&
                          run.seq < History::kMaxSequences && run.rows <= stored && run.first <= run.rows &&
                          run.count <= run.rows - run.first && run.offset <= stored - run.count;
      if (!inside) throw hdf5::Error(damaged);
      if (run.event >= std::ssize(header_.events)) continue;  // part of a step that did not end

      Series& series = series_[{*id, static_cast<int>(run.seq)}];
      const Shape row(values.begin() + 1, values.end());
      if (!series.runs.empty() && (series.runs.back().event > run.event || series.row != row))
        throw hdf5::Error(damaged);
      series.runs.push_back(run);
      series.row = row;
      series.first_dtype = first_dtype;
      shapes_[{static_cast<int>(run.event), static_cast<int>(run.seq), *id}] = shape_of(series, run);
    }
  }

  static Shape shape_of(const Series& series, const Run& run) {
    Shape shape = series.row;
    shape.insert(shape.begin(), run.rows);
    return shape;
  }

  void apply(TensorId id, const Series& series, const Run& run, Tensor& tensor) const {
    tensor.dtype = static_cast<DType>(run.dtype);
    tensor.shape = shape_of(series, run);
    const int64_t row_bytes = byte_size(tensor.dtype, element_count(series.row));
    tensor.bytes.resize(run.rows * row_bytes);
    if (run.count == 0) return;
    auto found = datasets_.find({id, tensor.dtype});
    if (found == datasets_.end()) {
      found = datasets_
                  .emplace(std::pair(id, tensor.dtype),
                           open_dataset(name_of(id), hdf5::values_name(tensor.dtype, series.first_dtype)))
                  .first;
    }
    const auto [in_file, in_memory] = hdf5::select_rows(found->second, run.offset, run.count);
    check(H5Dread(found->second, hdf5::float_type(tensor.dtype), in_memory, in_file, H5P_DEFAULT,
                  &tensor.bytes[run.first * row_bytes]));
  }

  std::filesystem::path path_;
  Id file_;
  std::map<std::pair<TensorId, int>, Series> series_;
  mutable int cached_layer_ = kNoLayer;
  mutable std::map<std::pair<TensorId, int>, Cursor> cursors_;
  mutable std::map<std::pair<TensorId, DType>, Id> datasets_;
};

}  // namespace

std::unique_ptr<Trace> open_hdf5_trace(const std::filesystem::path& path) {
  hdf5::quieten();
  try {
    return std::make_unique<Hdf5Trace>(path);
  } catch (const hdf5::Error& error) {
    throw InputError(path, std::string("not a whole firstdiff trace: ") + error.what());
  }
}

}  // namespace firstdiff
