// What the trace's writer and reader share: the layout's constants, and HDF5's C API with owners and errors.
#pragma once

#include <hdf5.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "core/platform/files.h"
#include "harness/trace/trace.h"

namespace firstdiff::hdf5 {

constexpr std::string_view kFormat = "firstdiff-trace/1";

// A row of a tensor's `index`. After `event`, the tensor of `seq` has `rows` rows, of which `count` from
// `first` are at `offset` in its values. A state's other rows are as they last were.
struct Run {
  int64_t event, seq, rows, first, count, offset, dtype;
};
constexpr hsize_t kRunColumns = sizeof(Run) / sizeof(int64_t);

// `values` has the tensor's first type. An engine that changes it gets one more dataset.
std::string values_name(DType dtype, DType first);

// It does not name the file.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Most builds of HDF5 are for one thread at a time, so whoever calls it holds this lock, which may be nested.
// It also stops HDF5 from printing its errors, and from loading any plugin that a file asks for.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_library();

// Throws Error, with HDF5's own reason, if the result of a call is negative.
int64_t check(int64_t result);

class Id {
 public:
  explicit Id(hid_t id) : id_(check(id)) {}
  Id(Id&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  ~Id();  // It takes the lock itself.
  operator hid_t() const { return id_; }
  hid_t release() { return std::exchange(id_, H5I_INVALID_HID); }

 private:
  hid_t id_;
};

Id open_for_reading(const platform::InputFile& file);
// A worker that starts later must not inherit the file, or it would hold HDF5's lock on it for as long as it
// lives.
void keep_from_children(hid_t file);

Id float_type(DType dtype);
Id space(const std::vector<hsize_t>& extent, const hsize_t* limit = nullptr);
std::vector<hsize_t> extent_of(hid_t dataset);

// Attributes of UTF-8 text.
void write_text(hid_t object, const char* name, const std::string& text);
void write_texts(hid_t object, const char* name, const std::vector<std::string>& texts);
std::string read_text(hid_t object, const char* name);

// The root's attributes. Reading and parsing also throw InputError, starting with `origin`.
using Attributes = std::map<std::string, std::string>;
void write_header(hid_t file, const TraceHeader& header);
Attributes read_attributes(hid_t file, const std::string& origin);
TraceHeader parse_header(Attributes texts, const std::string& origin);

}  // namespace firstdiff::hdf5
