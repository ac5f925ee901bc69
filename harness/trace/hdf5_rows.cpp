#include "harness/trace/hdf5_rows.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "core/formats/limits.h"

namespace firstdiff::hdf5 {
namespace {

constexpr int64_t kChunkBytes = 1 << 16;  // unless one row is larger
constexpr uint64_t kBestDeflateRatio = 1032;

int64_t rows_in_chunk(int64_t row_bytes) { return std::max<int64_t>(1, kChunkBytes / row_bytes); }

std::vector<hsize_t> with_rows(hsize_t rows, const Shape& row) {
  std::vector<hsize_t> extent{rows};
  extent.insert(extent.end(), row.begin(), row.end());
  return extent;
}

std::vector<hsize_t> start_of_row(hsize_t first, const Shape& row) {
  return with_rows(first, Shape(row.size()));
}

// `open` is H5Gopen2 or H5Dopen2, and `path` is for the message.
Id open_inside(hid_t (*open)(hid_t, const char*, hid_t), hid_t parent, const std::string& name,
               const std::string& path) {
  H5L_info_t about;
  check(H5Lget_info(parent, name.c_str(), &about, H5P_DEFAULT));
  if (about.type != H5L_TYPE_HARD) throw Error(path + " is a link, and links are not followed");
  return Id(open(parent, name.c_str(), H5P_DEFAULT));
}

Error wrong_checksum(const std::string& path, int64_t row) {
  return Error{fmt::format("damaged: the checksum of {} is wrong at row {}", path, row)};
}

std::vector<H5Z_filter_t> filters_of(hid_t properties) {
  std::vector<H5Z_filter_t> filters(check(H5Pget_nfilters(properties)));
  for (size_t i = 0; i < filters.size(); ++i)
    filters[i] = check(H5Pget_filter2(properties, i, nullptr, nullptr, nullptr, 0, nullptr, nullptr));
  return filters;
}

// Whether the filters have no setting that undo_filters does not know.
bool has_usual_filters(hid_t properties, size_t value_bytes) {
  unsigned options = 0;
  check(H5Pget_chunk_opts(properties, &options));
  for (int i = 0; i < check(H5Pget_nfilters(properties)); ++i) {
    size_t count = 1;
    unsigned setting = 0;
    const auto filter = check(H5Pget_filter2(properties, i, nullptr, &count, &setting, 0, nullptr, nullptr));
    if (filter == H5Z_FILTER_SHUFFLE && setting != value_bytes) return false;
  }
  return options == 0;
}

// The address of each block's chunk. Nothing if that would take too long, or if any chunk is not in its
// place.
std::vector<int64_t> chunk_addresses(hid_t dataset, const StoredLayout& layout) {
  std::vector<int64_t> addresses;
  const int64_t blocks = (layout.rows + layout.block_rows - 1) / layout.block_rows;
  auto add = [&](hsize_t first, haddr_t address, hsize_t size) {
    const bool is_next = first == addresses.size() * layout.block_rows && size == layout.chunk_bytes();
    if (is_next) addresses.push_back(static_cast<int64_t>(address));
    return is_next;
  };
#if H5_VERSION_GE(1, 14, 0)
  addresses.reserve(blocks);  // No exception may pass through HDF5.
  auto visit = [&](hsize_t first, haddr_t address, hsize_t size) {
    return add(first, address, size) && std::ssize(addresses) < blocks ? H5_ITER_CONT : H5_ITER_STOP;
  };
  const H5D_chunk_iter_op_t forward = [](const hsize_t* start, unsigned, haddr_t address, hsize_t size,
                                         void* visitor) {
    return (*static_cast<decltype(visit)*>(visitor))(start[0], address, size);
  };
  check(H5Dchunk_iter(dataset, H5P_DEFAULT, forward, &visit));
#else
  // Each call goes through all the chunks before the one that it is asked for. With more chunks than this, it
  // is quicker to have HDF5 fetch each when it is read.
  constexpr int64_t kMostChunks = 128;
  if (blocks > kMostChunks) return {};
  for (int64_t first = 0; first < layout.rows; first += layout.block_rows) {
    unsigned skipped_filters = 0;
    haddr_t address = 0;
    hsize_t size = 0;
    check(H5Dget_chunk_info_by_coord(dataset, start_of_row(first, layout.row).data(), &skipped_filters,
                                     &address, &size));
    if (!add(first, address, size)) break;
  }
#endif
  if (std::ssize(addresses) != blocks) addresses.clear();
  return addresses;
}

}  // namespace

size_t StoredLayout::chunk_bytes() const { return block_rows * row_bytes + kChecksumBytes; }

RowWriter::RowWriter(hid_t file, std::string name, Id type, Shape row, std::function<void(hid_t)> describe)
    : file_(file),
      name_(std::move(name)),
      type_(std::move(type)),
      row_(std::move(row)),
      describe_(std::move(describe)),
      row_bytes_(element_count(row_) * H5Tget_size(type_)),
      chunk_rows_(rows_in_chunk(row_bytes_)) {}

int64_t RowWriter::bytes_for(int64_t rows, int64_t row_bytes) {
  constexpr int64_t kEntryBytes = 16;  // in the list of chunks
  const int64_t chunk = std::clamp<int64_t>(rows, 1, rows_in_chunk(row_bytes));
  return (rows + chunk - 1) / chunk * (chunk * row_bytes + kChecksumBytes + kEntryBytes);
}

void RowWriter::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto piece =
        bytes.first(std::min<size_t>(bytes.size(), chunk_rows_ * row_bytes_ - pending_.size()));
    pending_.reserve(chunk_rows_ * row_bytes_ + kChecksumBytes);
    pending_.insert(pending_.end(), piece.begin(), piece.end());
    rows_ += std::ssize(piece) / row_bytes_;
    bytes = bytes.subspan(piece.size());
    if (rows_ - written_ == chunk_rows_) write_chunk();
  }
}

void RowWriter::finish() {
  if (!dataset_) {
    chunk_rows_ = std::max<int64_t>(1, rows_);  // a small dataset needs no padding
    create();
  }
  if (rows_ > written_) write_chunk();
  check(H5Dclose(dataset_->release()));
}

void RowWriter::create() {
  const Id properties(H5Pcreate(H5P_DATASET_CREATE));
  const std::vector<hsize_t> chunk = with_rows(chunk_rows_, row_), limit = with_rows(H5S_UNLIMITED, row_);
  check(H5Pset_chunk(properties, static_cast<int>(chunk.size()), chunk.data()));
  check(H5Pset_fletcher32(properties));
  check(H5Pset_obj_track_times(properties, false));
  dataset_.emplace(H5Dcreate2(file_, name_.c_str(), type_, space(with_rows(0, row_), limit.data()),
                              H5P_DEFAULT, properties, H5P_DEFAULT));
  describe_(*dataset_);
}

void RowWriter::write_chunk() {
  if (!dataset_) create();
  pending_.resize(chunk_rows_ * row_bytes_);
  const uint32_t sum = fletcher32(pending_);
  const auto sum_bytes = std::as_bytes(std::span(&sum, 1));
  pending_.insert(pending_.end(), sum_bytes.begin(), sum_bytes.end());
  check(H5Dset_extent(*dataset_, with_rows(rows_, row_).data()));
  check(H5Dwrite_chunk(*dataset_, H5P_DEFAULT, 0, start_of_row(written_, row_).data(), pending_.size(),
                       pending_.data()));
  written_ = rows_;
  pending_.clear();
}

Group::Group(hid_t file, std::string name)
    : name(std::move(name)), id(open_inside(H5Gopen2, file, this->name, this->name)) {}

Dataset::Dataset(const Group& group, const std::string& name, Id type)
    : path_(group.name + "/" + name),
      dataset_(open_inside(H5Dopen2, group.id, name, path_)),
      type_(std::move(type)) {
  const Id properties(H5Dget_create_plist(dataset_));
  const auto layout = check(H5Pget_layout(properties));
  if (layout == H5D_VIRTUAL || H5Pget_external_count(properties) != 0)
    throw Error(path_ + " is stored in another file, which is not opened");
  filters_ = filters_of(properties);
  for (const H5Z_filter_t filter : filters_) {
    if (filter != H5Z_FILTER_DEFLATE && filter != H5Z_FILTER_SHUFFLE && filter != H5Z_FILTER_FLETCHER32)
      throw Error(
          fmt::format("{} needs filter {}; only gzip, shuffle and fletcher32 are used", path_, filter));
  }
  const Id stored_type(H5Dget_type(dataset_));
  if (H5Tget_class(stored_type) != H5Tget_class(type_)) throw Error(path_ + " has the wrong kind of numbers");

  const std::vector<hsize_t> extent = extent_of(dataset_);
  if (extent.size() > limits::kRank)
    throw Error(fmt::format("{} has rank {}, over the limit of {}", path_, extent.size(), limits::kRank));
  layout_.row.assign(extent.begin() + 1, extent.end());
  layout_.rows = static_cast<int64_t>(extent[0]);
  if (!limits::is_countable({extent.begin(), extent.end()}) || element_count(layout_.row) == 0)
    throw Error(path_ + " has an impossible shape");
  layout_.row_bytes = element_count(layout_.row) * H5Tget_size(type_);
  layout_.block_rows = rows_in_chunk(layout_.row_bytes);

  if (check(H5Tequal(stored_type, type_)) == 0) return;
  if (layout == H5D_CONTIGUOUS) layout_.storage = Storage::flat;
  if (layout != H5D_CHUNKED) return;
  std::vector<hsize_t> chunk(extent.size());
  check(H5Pget_chunk(properties, static_cast<int>(chunk.size()), chunk.data()));
  if (chunk != with_rows(chunk[0], layout_.row) || chunk[0] == 0 ||
      chunk[0] > static_cast<hsize_t>(layout_.block_rows) ||
      !has_usual_filters(properties, H5Tget_size(type_)))
    return;
  layout_.storage = filters_ == std::vector{H5Z_FILTER_FLETCHER32} ? Storage::own : Storage::filtered;
  layout_.block_rows = static_cast<int64_t>(chunk[0]);
}

void Dataset::require_stored(uint64_t stored, uint64_t file_bytes) const {
  const uint64_t size = std::clamp<uint64_t>(H5Tget_size(Id(H5Dget_type(dataset_))), 1, 16);
  const uint64_t claimed = layout_.rows * element_count(layout_.row) * size;
  const bool deflated = std::ranges::count(filters_, H5Z_FILTER_DEFLATE) > 0;
  if (stored > file_bytes || claimed / (deflated ? kBestDeflateRatio : 1) > stored)
    throw Error(fmt::format("{} claims {} bytes, which the file does not hold", path_, claimed));
}

void Dataset::locate_rows(uint64_t file_bytes, bool by_address, const std::function<void()>& progressed) {
  constexpr int64_t kChunksAtOnce = 1 << 10;
  Storage& storage = layout_.storage;
  require_stored(storage == Storage::own ? file_bytes : H5Dget_storage_size(dataset_), file_bytes);
  if (layout_.rows == 0) return;
  if (storage == Storage::own && by_address) layout_.chunks = chunk_addresses(dataset_, layout_);
  if (!layout_.chunks.empty()) return;
  for (int64_t block = 0; block * layout_.block_rows < layout_.rows; ++block) {
    if (storage == Storage::own) {
      require_chunk(block * layout_.block_rows, layout_.chunk_bytes());
    } else if (storage != Storage::filtered) {
      return;
    } else if (!filtered_size(block * layout_.block_rows)) {
      storage = Storage::other;
    }
    if (block % kChunksAtOnce == 0) progressed();
  }
}

// Nothing for a chunk that was never written, or is larger than any filter would make it.
std::optional<size_t> Dataset::filtered_size(int64_t first) const {
  hsize_t stored = 0;
  const bool found =
      H5Dget_chunk_storage_size(dataset_, start_of_row(first, layout_.row).data(), &stored) >= 0;
  if (!found || stored == 0 || stored > most_filtered_bytes(layout_.chunk_bytes())) return std::nullopt;
  return stored;
}

void Dataset::require_chunk(int64_t first, size_t bytes) const {
  hsize_t stored = 0;
  check(H5Dget_chunk_storage_size(dataset_, start_of_row(first, layout_.row).data(), &stored));
  if (stored != bytes) throw wrong_checksum(path_, first);
}

void Dataset::read_chunk(int64_t first, std::span<std::byte> into) const {
  require_chunk(first, into.size());
  fetch(first, into);
}

std::vector<H5Z_filter_t> Dataset::read_filtered(int64_t first, std::vector<std::byte>& into) const {
  const std::optional<size_t> size = filtered_size(first);
  if (!size) throw wrong_checksum(path_, first);
  into.resize(*size);
  const uint32_t skipped = fetch(first, into);
  std::vector<H5Z_filter_t> applied;
  for (size_t i = 0; i < filters_.size(); ++i) {
    if ((skipped >> i & 1) == 0) applied.push_back(filters_[i]);
  }
  return applied;
}

// Returns a bit for each filter that the chunk has skipped.
uint32_t Dataset::fetch(int64_t first, std::span<std::byte> into) const {
  const std::vector<hsize_t> start = start_of_row(first, layout_.row);
  uint32_t skipped_filters = 0;
#if H5_VERSION_GE(2, 0, 0)
  size_t size = into.size();
  check(H5Dread_chunk2(dataset_, H5P_DEFAULT, start.data(), &skipped_filters, into.data(), &size));
#else
  check(H5Dread_chunk(dataset_, H5P_DEFAULT, start.data(), &skipped_filters, into.data()));
#endif
  return skipped_filters;
}

void Dataset::read(int64_t first, int64_t count, std::byte* into) const {
  const std::vector<hsize_t> extent = with_rows(count, layout_.row);
  const Id in_file(H5Dget_space(dataset_));
  check(H5Sselect_hyperslab(in_file, H5S_SELECT_SET, start_of_row(first, layout_.row).data(), nullptr,
                            extent.data(), nullptr));
  std::memset(into, 0, count * layout_.row_bytes);  // a chunk that was never written may leave it as it is
  check(H5Dread(dataset_, type_, space(extent), in_file, H5P_DEFAULT, into));
}

std::span<const std::byte> RowReader::read(int64_t first, int64_t most) {
  const int64_t block = first / layout_.block_rows, begin = block * layout_.block_rows;
  const int64_t end = std::min(begin + layout_.block_rows, layout_.rows);
  if (block != block_) {
    block_ = -1;
    if (!buffer_) buffer_ = std::make_unique_for_overwrite<std::byte[]>(layout_.chunk_bytes());
    if (layout_.storage == Storage::own) {
      read_chunk(begin, buffer_.get());
    } else if (layout_.storage == Storage::filtered) {
      read_filtered(begin, buffer_.get());
    } else {
      const auto lock = lock_library();
      dataset().read(begin, end - begin, buffer_.get());
    }
    block_ = block;
  }
  return {&buffer_[(first - begin) * layout_.row_bytes],
          static_cast<size_t>(std::min(most, end - first) * layout_.row_bytes)};
}

// The caller holds the library's lock.
const Dataset& RowReader::dataset() {
  if (!dataset_) dataset_.emplace(open_());
  if (dataset_->layout().row != layout_.row) throw Error(path_ + " changed while it was being read");
  return *dataset_;
}

void RowReader::read_chunk(int64_t first, std::byte* into) {
  const std::span chunk(into, layout_.chunk_bytes());
  if (layout_.chunks.empty()) {
    const auto lock = lock_library();
    dataset().read_chunk(first, chunk);
  } else {
    try {
      if (!file_.read(layout_.chunks.at(first / layout_.block_rows), chunk))
        throw Error("the file ends too soon");
    } catch (const std::system_error& error) {
      throw Error(error.what());
    }
  }
  if (!ends_in_its_checksum(chunk)) throw wrong_checksum(path_, first);
}

void RowReader::read_filtered(int64_t first, std::byte* into) {
  std::vector<std::byte> chunk;
  auto lock = lock_library();
  const std::vector<H5Z_filter_t> filters = dataset().read_filtered(first, chunk);
  lock.unlock();
  if (!undo_filters(std::move(chunk), filters, layout_.row_bytes / element_count(layout_.row),
                    {into, layout_.chunk_bytes() - kChecksumBytes}))
    throw wrong_checksum(path_, first);
}

}  // namespace firstdiff::hdf5
