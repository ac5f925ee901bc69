// The arrays of a dump's files, of which any run of values can be read without the rest.
#pragma once

#include <deque>
#include <mutex>
#include <set>

#include "core/formats/stored_array.h"
#include "harness/trace/arranged.h"

namespace firstdiff {

class DumpArrays {
 public:
  void add_file(const std::filesystem::path& file) { files_.push_back(file); }
  void add(StoredArray array) { entries_.push_back({files_.size() - 1, std::move(array)}); }  // of that file

  std::filesystem::path file(size_t array) const { return files_[entries_[array].file]; }
  const std::string& name(size_t array) const { return entries_[array].array.name; }

  // Its values are row-major, in this machine's byte order. It throws InputError.
  std::unique_ptr<SentTrace::Reader> reader() const;

 private:
  class Mapper;
  struct Entry {
    size_t file;  // index into files_
    StoredArray array;
  };

  // A member of an .npz file has one checksum, and if it is compressed, only one way in. Readers share what
  // that has cost, so that a long step which is read in parts is not gone through once for each.
  void verify(size_t array, std::span<const std::byte> member) const;
  std::shared_ptr<const Tensor> inflated(size_t array, bool keep) const;

  std::vector<std::string> files_;
  std::vector<Entry> entries_;
  mutable std::mutex mutex_;
  mutable std::set<size_t> verified_;
  mutable std::deque<std::pair<size_t, std::shared_ptr<const Tensor>>> inflated_;  // the newest first
};

}  // namespace firstdiff
