// What std::filesystem lacks: open files, locks and private folders.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <utility>

namespace firstdiff::platform {

// Owns the number by which the system knows an open file, pipe or socket. A negative one means none.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_ = -1;
};

// Keeps a descriptor that a library has opened from the programs that this process starts.
void keep_from_children(int descriptor);

// A regular file that is open for reading. It stays the same file if another takes its name.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);  // throws InputError

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }
  int descriptor() const { return descriptor_.number(); }
  // A name by which a library in this process can open this very file.
  std::filesystem::path alias() const;
  // Fills `into` from the offset `at`, on any thread. False if the file ends first. Throws std::system_error.
  bool read(uint64_t at, std::span<std::byte> into) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  uint64_t size_ = 0;
};

// A file by which processes take turns. The lock ends with this object, or with its process.
class LockFile {
 public:
  LockFile() = default;

  // Makes the file if need be, and waits for the lock. A holder may remove the file before it lets go. On a
  // file system that has no locks, this succeeds at once and `try_lock` never does.
  static LockFile lock(const std::filesystem::path& path, std::error_code& error);
  // Locks a file that exists and that nobody holds.
  static LockFile try_lock(const std::filesystem::path& path);

  explicit operator bool() const { return descriptor_.number() >= 0; }

 private:
  explicit LockFile(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

  Descriptor descriptor_;
};

// Makes a folder that only this user can enter. The pattern ends in XXXXXX, which becomes a new name.
std::filesystem::path make_private_folder(const std::filesystem::path& pattern, std::error_code& error);

// Whether this is a folder of this user's, and not a link to one.
bool is_own_folder(const std::filesystem::path& path);

// Does nothing to a folder that is not empty, or to anything but a folder.
void remove_empty_folder(const std::filesystem::path& path);

}  // namespace firstdiff::platform
