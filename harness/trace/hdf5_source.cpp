// HDF5 reads a Source through a file driver of ours, which thereby learns where a chunk lies. The library's
// own call for that goes through all the chunks before it.
#include "harness/trace/hdf5_source.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/error.h"

#if __has_include(<H5FDdevelop.h>)
#include <H5FDdevelop.h>
#endif

namespace firstdiff::hdf5 {
namespace {

struct DriverFile : H5FD_t {
  const Source* source;
  haddr_t end_of_addresses;
};

// A read into this room is only noted.
struct Sought {
  std::span<std::byte> room;
  std::optional<uint64_t> address;
};
thread_local Sought sought;

herr_t read_or_note(H5FD_t* file, H5FD_mem_t, hid_t, haddr_t at, size_t size, void* buffer) {
  if (buffer == sought.room.data() && size == sought.room.size()) {
    sought.address = at;
    return 0;
  }
  // HDF5 reads ahead, and expects zeros past the end.
  const Source& source = *static_cast<DriverFile*>(file)->source;
  const std::span into(static_cast<std::byte*>(buffer), size);
  const size_t stored = std::min<uint64_t>(size, source.size() - std::min<uint64_t>(at, source.size()));
  std::ranges::fill(into.subspan(stored), std::byte{});
  try {
    source.read(at, into.first(stored));
  } catch (const std::exception&) {
    return -1;
  }
  return 0;
}

H5FD_class_t driver_class() {
  H5FD_class_t driver{};
#ifdef H5FD_CLASS_VERSION
  driver.version = H5FD_CLASS_VERSION;
  driver.value = H5_VFD_RESERVED + 1;  // among those for private use
#endif
  driver.name = "firstdiff";
  driver.maxaddr = INT64_MAX;
  driver.fc_degree = H5F_CLOSE_WEAK;
  driver.fapl_size = sizeof(void*);
  driver.open = [](const char*, unsigned, hid_t access, haddr_t) -> H5FD_t* {
    const auto* source = static_cast<const Source* const*>(H5Pget_driver_info(access));
    return source ? new (std::nothrow) DriverFile{{}, *source, 0} : nullptr;
  };
  driver.close = [](H5FD_t* file) {
    delete static_cast<DriverFile*>(file);
    return 0;
  };
  driver.get_eoa = [](const H5FD_t* file, H5FD_mem_t) {
    return static_cast<const DriverFile*>(file)->end_of_addresses;
  };
  driver.set_eoa = [](H5FD_t* file, H5FD_mem_t, haddr_t end) {
    static_cast<DriverFile*>(file)->end_of_addresses = end;
    return 0;
  };
  driver.get_eof = [](const H5FD_t* file, H5FD_mem_t) -> haddr_t {
    return static_cast<const DriverFile*>(file)->source->size();
  };
  driver.read = read_or_note;
  driver.write = [](H5FD_t*, H5FD_mem_t, hid_t, haddr_t, size_t, const void*) { return -1; };
  return driver;
}

}  // namespace

Source::Source(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  if (!is_regular_file(path_, error))
    throw InputError(path_, exists(path_, error) ? "not a regular file" : "no such file");
  descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) throw InputError(path_, std::string("cannot open: ") + std::strerror(errno));
  size_ = std::max<off_t>(0, lseek(descriptor_, 0, SEEK_END));
}

Source::~Source() { close(descriptor_); }

void Source::read(uint64_t at, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got = pread(descriptor_, into.data(), into.size(), static_cast<off_t>(at));
    if (got == 0) throw Error("the file ends too soon");
    if (got < 0 && errno != EINTR) throw Error(std::strerror(errno));
    if (got < 0) continue;
    into = into.subspan(got);
    at += got;
  }
}

Id Source::open() const {
  const H5FD_class_t callbacks = driver_class();
  const Id driver(H5FDregister(&callbacks)), access(H5Pcreate(H5P_FILE_ACCESS));
  const Source* self = this;
  check(H5Pset_driver(access, driver, static_cast<const void*>(&self)));
  return Id(H5Fopen(path_.c_str(), H5F_ACC_RDONLY, access));
}

std::optional<uint64_t> locate_chunk(hid_t dataset, const hsize_t* start, std::span<std::byte> room) {
  sought = {room};
  uint32_t skipped_filters = 0;
#if H5_VERSION_GE(2, 0, 0)
  size_t size = room.size();
  const herr_t status = H5Dread_chunk2(dataset, H5P_DEFAULT, start, &skipped_filters, room.data(), &size);
#else
  const herr_t status = H5Dread_chunk(dataset, H5P_DEFAULT, start, &skipped_filters, room.data());
#endif
  const Sought found = std::exchange(sought, {});
  check(status);
  return found.address;
}

}  // namespace firstdiff::hdf5
