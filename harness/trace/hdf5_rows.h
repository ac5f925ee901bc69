// Datasets as lists of rows, in chunks of whole rows that each end in HDF5's own Fletcher-32 checksum. Chunks
// go to and from the file directly: the library's pipeline takes 20 µs a call, and copies and sums slowly.
#pragma once

#include "harness/trace/hdf5_source.h"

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

struct StoredLayout {
  int64_t rows = 0, row_bytes = 0;
  int64_t block_rows = 0;  // so many are read at once
  Shape row;
  std::vector<int64_t> chunks;  // where each block is in the file; empty if only HDF5 can read them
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
  // Finds the chunks, if they are as RowWriter makes them. Throws Error if the dataset claims more than it
  // stores.
  void locate_rows(uint64_t file_bytes, const std::function<void()>& progressed);
  void read(int64_t first, int64_t count, std::byte* into) const;  // through the library

 private:
  void require_stored(uint64_t stored, uint64_t file_bytes) const;

  std::string path_;
  Id dataset_, type_;
  StoredLayout layout_;
  bool direct_ = false, deflated_ = false;
};

// It calls HDF5 only through `library`, and only where the layout has no chunks.
class RowReader {
 public:
  using Library = std::function<void(int64_t first, int64_t count, std::byte* into)>;

  RowReader(const Source& source, const StoredLayout& layout, std::string path, Library library)
      : source_(source), layout_(layout), path_(std::move(path)), library_(std::move(library)) {}

  // Valid until the next call.
  std::span<const std::byte> read(int64_t first, int64_t count);

 private:
  void read_chunk(int64_t first, std::byte* into) const;

  const Source& source_;
  const StoredLayout& layout_;
  std::string path_;
  Library library_;
  int64_t begin_ = 0, end_ = 0;  // the rows in the buffer
  std::unique_ptr<std::byte[]> buffer_;
  int64_t capacity_ = 0;
};

}  // namespace firstdiff::hdf5
