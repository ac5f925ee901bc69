// Datasets as lists of rows, in chunks of whole rows that each end in HDF5's own Fletcher-32 checksum. Chunks
// go to and from the file directly: the library's pipeline takes 20 µs a call, and copies and sums slowly.
#pragma once

#include "harness/trace/hdf5_filters.h"

namespace firstdiff::hdf5 {

class RowWriter {
 public:
  // `describe` adds the attributes, once the dataset is made.
  RowWriter(hid_t file, std::string name, Id type, Shape row, std::function<void(hid_t)> describe);

  static int64_t bytes_for(int64_t rows, int64_t row_bytes);  // in the file, with the last chunk's padding

  int64_t rows() const { return rows_; }
  void append(std::span<const std::byte> bytes);  // whole rows
  void finish();

 private:
  void create();
  void write_chunk();

  hid_t file_;
  std::string name_;
  Id type_;
  Shape row_;
  std::function<void(hid_t)> describe_;
  int64_t row_bytes_, chunk_rows_;
  int64_t rows_ = 0, written_ = 0;
  std::optional<Id> dataset_;
  std::vector<std::byte> pending_;
};

enum class Storage {
  own,       // Each block is one chunk, as RowWriter makes them.
  filtered,  // The same with other filters, as h5repack leaves them.
  flat,      // Bare values of the right type, in one piece.
  other,     // Only HDF5 can put it together.
};

struct StoredLayout {
  int64_t rows = 0, row_bytes = 0;
  int64_t block_rows = 0;  // so many are read at once
  Storage storage = Storage::other;
  Shape row;
  std::vector<int64_t> chunks;  // where each block is in the file; empty if only HDF5 can find them

  size_t chunk_bytes() const;  // with the checksum
};

// The datasets of one tensor name.
struct Group {
  Group(hid_t file, std::string name);  // throws Error if that is a link

  std::string name;
  Id id;
};

class Dataset {
 public:
  // Opens group/name, to be read as `type`. Throws Error if that would take another file or a plugin.
  Dataset(const Group& group, const std::string& name, Id type);

  const StoredLayout& layout() const { return layout_; }
  // With `by_address`, notes where the chunks are, if HDF5 can tell that quickly. Throws Error if the dataset
  // claims more than it stores.
  void locate_rows(uint64_t file_bytes, bool by_address, const std::function<void()>& progressed);
  // The chunk that starts at row `first`, with its checksum, which is not verified. It is for Storage::own.
  void read_chunk(int64_t first, std::span<std::byte> into) const;
  // The same for Storage::filtered. Returns the filters that it has been through.
  std::vector<H5Z_filter_t> read_filtered(int64_t first, std::vector<std::byte>& into) const;
  void read(int64_t first, int64_t count, std::byte* into) const;  // through HDF5's filters

 private:
  void require_stored(uint64_t stored, uint64_t file_bytes) const;
  void require_chunk(int64_t first, size_t bytes) const;
  std::optional<size_t> filtered_size(int64_t first) const;
  uint32_t fetch(int64_t first, std::span<std::byte> into) const;

  std::string path_;
  Id dataset_, type_;
  StoredLayout layout_;
  std::vector<H5Z_filter_t> filters_;
};

// Where the layout has the chunks' places, this never calls HDF5, so threads do not wait for each other.
// Otherwise it opens the dataset when it first needs it.
class RowReader {
 public:
  using Open = std::function<Dataset()>;

  RowReader(const platform::InputFile& file, const StoredLayout& layout, std::string path, Open open)
      : file_(file), layout_(layout), path_(std::move(path)), open_(std::move(open)) {}

  // Up to `most` rows, as far as the end of the first one's block. Valid until the next call. Throws Error.
  std::span<const std::byte> read(int64_t first, int64_t most);

 private:
  const Dataset& dataset();
  void read_chunk(int64_t first, std::byte* into);
  void read_filtered(int64_t first, std::byte* into);

  const platform::InputFile& file_;
  const StoredLayout& layout_;
  std::string path_;
  Open open_;
  std::optional<Dataset> dataset_;
  int64_t block_ = -1;  // that is in the buffer
  std::unique_ptr<std::byte[]> buffer_;
};

}  // namespace firstdiff::hdf5
