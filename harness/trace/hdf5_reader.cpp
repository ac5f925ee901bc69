#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/interrupt.h"
#include "core/text.h"
#include "harness/trace/hdf5_series.h"
#include "harness/trace/hdf5_survey.h"
#include "harness/trace/hdf5_trace.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;
using hdf5::RowReader;
using hdf5::Run;
using hdf5::Series;

struct StoredName {
  std::optional<DType> first_dtype;
  std::map<DType, hdf5::StoredLayout> values;
  std::map<int, Series> series;  // by sequence
};

struct Source {
  platform::InputFile file;
  std::optional<hdf5::Id> library;  // The same file in HDF5, if only that can find some dataset's chunks.
};

class Hdf5Reader : public Trace::Reader {
 public:
  Hdf5Reader(const Trace& trace, const Source& source, const std::map<TensorId, StoredName>& names)
      : Reader(trace), source_(source), names_(names) {}

  // A state is usually read at one event after another, so its last value is kept and brought up to date.
  Tensor read(const TensorKey& key) override {
    const Place place = enter(key);
    int64_t fresh = 0;
    for (const Run& run : place.runs) fresh += run.count;
    if (fresh == place.rows) return Reader::read(key);

    Cursor& cursor = cursors_[{key.id, key.seq}];
    if (cursor.event > key.event) cursor = {};
    const int since = std::exchange(cursor.event, kNoEvent);  // in case this throws
    cursor.bytes.resize(place.rows * place.row_bytes);
    copy(place, since, {0, place.rows}, cursor.bytes.data());
    cursor.event = key.event;
    return {place.dtype, place.series.shape(place.rows), cursor.bytes};
  }

  // Those that lie in one chunk need no copy.
  TensorView view_rows(const TensorKey& key, int64_t width, int64_t first, int64_t most) override {
    const Place place = enter(key);
    const auto run = std::ranges::upper_bound(place.runs, first, {},
                                              [](const Run& each) { return each.first + each.count; });
    if (width != place.width || run == place.runs.end() || run->first > first)
      return Reader::view_rows(key, width, first, most);
    const int64_t skipped = first - run->first;
    const auto bytes = stored(place, run->offset + skipped, std::min(most, run->count - skipped));
    return {place.dtype, {std::ssize(bytes) / place.row_bytes, width}, bytes};
  }

  std::vector<Trace::Rows> changed_rows(const TensorKey& key, int64_t width) override {
    const Place place = enter(key);
    std::vector<Trace::Rows> all;
    for (const Run& run : place.runs) {
      if (run.count > 0)
        all.push_back(
            {run.first * place.width / width, ((run.first + run.count) * place.width + width - 1) / width});
    }
    return merged(std::move(all), place.rows * place.width / width);
  }

 private:
  static constexpr int kNoEvent = -1;

  // One tensor of the trace.
  struct Place {
    TensorKey key;
    const Series& series;
    std::span<const Run> runs;  // of its own event

    DType dtype = static_cast<DType>(runs[0].dtype);
    int64_t rows = runs[0].rows, width = element_count(series.row), row_bytes = byte_size(dtype, width);
  };

  // A state as it was at one event.
  struct Cursor {
    int event = kNoEvent;
    std::vector<std::byte> bytes;
  };

  Tensor read_values(const TensorKey& key, int64_t first, int64_t count) override {
    const Place place = enter(key);
    return values_among_rows(place.width, first, count, [&](int64_t row, int64_t rows) {
      Tensor tensor{place.dtype, {}, std::vector<std::byte>(rows * place.row_bytes)};
      copy(place, kNoEvent, {row, row + rows}, tensor.bytes.data());
      return tensor;
    });
  }

  // Only one layer's buffers are kept.
  Place enter(const TensorKey& key) {
    const Series& series = names_.at(key.id).series.at(key.seq);
    const std::span<const Run> own = series.of(key.event);
    if (own.empty())
      throw std::out_of_range(fmt::format("the trace has no {} in event {}", name_of(key.id), key.event));
    if (std::exchange(layer_, key.id.layer) != key.id.layer) {
      cursors_.clear();
      rows_.clear();
    }
    return {key, series, own};
  }

  // Those of the rows that were written after the event `since`.
  void copy(const Place& place, int since, Trace::Rows rows, std::byte* into) {
    const int64_t row_bytes = place.row_bytes;
    for (const Series::Piece& piece : place.series.latest(since, place.key.event, rows)) {
      for (int64_t done = 0; done < piece.count;) {
        const auto bytes = stored(place, piece.offset + done, piece.count - done);
        std::ranges::copy(bytes, into + (piece.first + done - rows.first) * row_bytes);
        done += std::ssize(bytes) / row_bytes;
      }
    }
  }

  RowReader& rows_of(TensorId id, DType dtype) {
    if (const auto found = rows_.find({id, dtype}); found != rows_.end()) return found->second;
    const StoredName& stored = names_.at(id);
    const std::string name = hdf5::values_name(dtype, stored.first_dtype.value_or(dtype));
    const auto open = [this, id, name, dtype] {
      return hdf5::Dataset(hdf5::Group(source_.library.value(), name_of(id)), name, hdf5::float_type(dtype));
    };
    return rows_
        .try_emplace({id, dtype}, source_.file, stored.values.at(dtype), name_of(id) + "/" + name, open)
        .first->second;
  }

  // From 1 to `most` rows of the dataset.
  std::span<const std::byte> stored(const Place& place, int64_t offset, int64_t most) {
    const TensorId id = place.key.id;
    poll_interrupt();
    try {
      return rows_of(id, place.dtype).read(offset, most);
    } catch (const hdf5::Error& error) {
      throw InputError(source_.file.path(), fmt::format("{} cannot be read: {}", name_of(id), error.what()));
    }
  }

  const Source& source_;
  const std::map<TensorId, StoredName>& names_;
  int layer_ = kNoLayer;
  std::map<std::pair<TensorId, int>, Cursor> cursors_;
  std::map<std::pair<TensorId, DType>, RowReader> rows_;
};

// Has the file surveyed, here or by a guard, and passes on the messages.
using Survey = std::function<void(const platform::InputFile&, const Send&)>;

class Hdf5Trace : public Trace, private hdf5::SurveyListener {
 public:
  Hdf5Trace(platform::InputFile file, const Survey& survey) : source_{std::move(file)} {
    try {
      survey(source_.file, [this](std::string_view message) { receive(message); });
      if (needs_library_) {
        const auto lock = hdf5::lock_library();
        source_.library.emplace(hdf5::open_for_reading(source_.file));
      }
    } catch (const hdf5::Error& error) {
      throw hdf5::not_a_trace(source_.file.path(), error);
    }
    list_shapes();
  }

  fs::path file(std::optional<int>) const override { return source_.file.path(); }
  Tensor read(const TensorKey& key) const override { return reader_.read(key); }
  std::unique_ptr<Reader> reader() const override {
    return std::make_unique<Hdf5Reader>(*this, source_, names_);
  }

 private:
  // A map fills several times as fast in the order of its keys.
  void list_shapes() {
    struct Listed {
      TensorId id;
      const Series* series;
      int64_t rows;
    };
    std::vector<std::map<int, std::vector<Listed>>> events(header_.events.size());
    for (const auto& [id, name] : names_) {
      for (const auto& [seq, series] : name.series) {
        for (const Run& run : series.runs()) events[run.event][seq].push_back({id, &series, run.rows});
      }
    }
    for (int event = 0; event < std::ssize(events); ++event) {
      poll_interrupt();
      for (const auto& [seq, all] : events[event]) {
        for (const Listed& each : all)
          shapes_.emplace_hint(shapes_.end(), TensorKey{event, seq, each.id}, each.series->shape(each.rows));
      }
    }
  }

  void attributes(hdf5::Attributes all) override {
    header_ = hdf5::parse_header(std::move(all), source_.file.path());
  }
  void name(const std::string& name) override {
    const auto id = parse_tensor_name(name);
    if (!id || name_of(*id) != name)
      throw InputError(source_.file.path(), "unknown tensor name " + quote(name));
    current_ = names_.try_emplace(*id).first;
  }
  void values(DType dtype, hdf5::StoredLayout layout) override {
    StoredName& stored = current_->second;
    if (!stored.first_dtype) stored.first_dtype = dtype;
    needs_library_ |= layout.chunks.empty();
    stored.values[dtype] = std::move(layout);
  }

  void run(const Run& run) override {
    auto& [id, stored] = *current_;
    const hdf5::StoredLayout& values = stored.values.at(static_cast<DType>(run.dtype));
    if (std::min({run.event, run.seq, run.first, run.count, run.offset}) < 0 ||
        run.seq >= History::kMaxSequences || run.rows > values.rows || run.first > run.rows ||
        run.count > run.rows - run.first || run.offset > values.rows - run.count)
      throw hdf5::damaged_index(name_of(id));
    if (run.event >= std::ssize(header_.events)) return;  // part of a step that did not end

    Series& series = stored.series[static_cast<int>(run.seq)];
    if (series.runs().empty()) series.row = values.row;
    if (!series.admits(run) || series.row != values.row) throw hdf5::damaged_index(name_of(id));
    series.add(run);
  }

  Source source_;
  bool needs_library_ = false;
  std::map<TensorId, StoredName> names_;
  std::map<TensorId, StoredName>::iterator current_;  // in the survey
  mutable Hdf5Reader reader_{*this, source_, names_};
};

struct HeaderListener : hdf5::SurveyListener {
  void attributes(hdf5::Attributes all) override { texts = std::move(all); }
  void name(const std::string&) override {}
  void values(DType, hdf5::StoredLayout) override {}
  void run(const Run&) override {}

  hdf5::Attributes texts;
};

fs::path& guard_folder() {
  static fs::path folder = platform::own_program().parent_path().parent_path() / "lib" / "firstdiff";
  return folder;
}

std::vector<std::string> guard_command(const char* scope, const fs::path& trace) {
  return {guard_folder() / "firstdiff-guard", scope, trace};
}

}  // namespace

void set_guard_folder(const fs::path& folder) { guard_folder() = folder; }

Opening start_opening_hdf5_trace(const fs::path& path) {
  const auto file = std::make_shared<platform::InputFile>(path);
  const auto guard = std::make_shared<Guard>(guard_command("all", path), *file);
  return [file, guard] {
    return std::make_unique<Hdf5Trace>(std::move(*file),
                                       [&](const platform::InputFile&, const Send& receive) {
                                         const auto mishap = guard->listen(receive);
                                         if (mishap && mishap->thrown) throw InputError(*mishap->thrown);
                                         if (mishap)
                                           throw hdf5::Error("it is so damaged that HDF5 cannot read it");
                                       });
  };
}

std::unique_ptr<Trace> open_hdf5_trace(const fs::path& path, bool trusted) {
  if (!trusted) return start_opening_hdf5_trace(path)();
  return std::make_unique<Hdf5Trace>(platform::InputFile(path),
                                     [&](const platform::InputFile& file, const Send& receive) {
                                       hdf5::survey(file, path, hdf5::Scope::all, receive);
                                     });
}

std::optional<TraceHeader> own_trace_header(const fs::path& path) {
  std::optional<platform::InputFile> file;
  try {
    file.emplace(path);
  } catch (const InputError&) {
    return std::nullopt;
  }
  HeaderListener header;
  const auto mishap = Guard(guard_command("header", path), *file).listen([&](std::string_view news) {
    header.receive(news);
  });
  if (mishap || !header.texts.contains("checksum")) return std::nullopt;
  try {
    return hdf5::parse_header(std::move(header.texts), path);
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

}  // namespace firstdiff
