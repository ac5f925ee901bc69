// Datasets as lists of rows, in chunks of whole rows that each end in HDF5's own Fletcher-32 checksum. Chunks
// go to and from the file directly: the library's pipeline takes 20 µs a call, and copies and sums slowly.
#pragma once

#include "harness/trace/hdf5.h"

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

class RowReader {
 public:
  // Opens group/name, to be read as `type`. Throws Error if that would take another file or a plugin.
  RowReader(hid_t file, const std::string& group, const std::string& name, Id type);

  int64_t rows() const { return rows_; }
  const Shape& row() const { return row_; }
  int64_t block_rows() const { return block_rows_; }  // so many are read at once
  bool is_direct() const { return direct_; }
  // Throws Error if the dataset claims more than it stores. It goes through the list of chunks.
  void require_stored(uint64_t file_bytes) const;

  // Valid until the next call.
  std::span<const std::byte> read(int64_t first, int64_t count);

 private:
  void read_chunk(int64_t first, std::byte* into) const;
  void read_through_library(int64_t first, int64_t count, std::byte* into) const;

  std::string path_;
  Id dataset_, type_;
  Shape row_;
  int64_t rows_ = 0, row_bytes_ = 0, block_rows_ = 0;
  bool direct_ = false, deflated_ = false;
  int64_t begin_ = 0, end_ = 0;  // the rows in the buffer
  std::unique_ptr<std::byte[]> buffer_;
  int64_t capacity_ = 0;
};

}  // namespace firstdiff::hdf5
