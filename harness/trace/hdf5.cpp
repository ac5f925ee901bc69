#include "harness/trace/hdf5.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/formats/limits.h"

namespace firstdiff::hdf5 {
namespace {

std::recursive_mutex library_mutex;

Id text_type() {
  Id type(H5Tcopy(H5T_C_S1));
  check(H5Tset_size(type, H5T_VARIABLE));
  check(H5Tset_cset(type, H5T_CSET_UTF8));
  return type;
}

void write_attribute(hid_t object, const char* name, hid_t shape, const char* const* texts) {
  const Id type = text_type();
  const Id attribute(H5Acreate2(object, name, type, shape, H5P_DEFAULT, H5P_DEFAULT));
  check(H5Awrite(attribute, type, texts));
}

}  // namespace

std::string values_name(DType dtype, DType first) {
  return dtype == first ? "values" : "values_" + std::string(info(dtype).name);
}

std::unique_lock<std::recursive_mutex> lock_library() {
  std::unique_lock lock(library_mutex);
  H5dont_atexit();  // its clean-up crashes on a file that could not be closed, as on a full disk
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  H5PLset_loading_state(0);
  return lock;
}

int64_t check(int64_t result) {
  if (result >= 0) return result;
  std::string reason = "HDF5 error";
  const auto innermost = [](unsigned depth, const H5E_error2_t* error, void* out) -> herr_t {
    if (depth == 0 && error->desc) *static_cast<std::string*>(out) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, innermost, &reason);
  // A failed system call is described at length; its own message is what helps.
  constexpr std::string_view kSystem = "error message = '";
  if (const size_t at = reason.find(kSystem); at != std::string::npos) {
    reason = reason.substr(at + kSystem.size());
    reason = reason.substr(0, reason.find('\''));
  }
  std::ranges::replace(reason, '\n', ' ');
  throw Error(reason);
}

Id::~Id() {
  if (id_ < 0) return;
  const std::lock_guard lock(library_mutex);
  H5Idec_ref(id_);
}

Id open_for_reading(const platform::InputFile& file) {
  const Id access(H5Pcreate(H5P_FILE_ACCESS));
  check(H5Pset_fapl_sec2(access));  // whatever HDF5_DRIVER says
  // A lock would keep h5py from editing a trace that is open here, and some file systems have none.
  check(H5Pset_file_locking(access, false, true));
  Id opened(H5Fopen(file.alias().c_str(), H5F_ACC_RDONLY, access));
  keep_from_children(opened);
  return opened;
}

void keep_from_children(hid_t file) {
  void* descriptor = nullptr;
  check(H5Fget_vfd_handle(file, H5P_DEFAULT, &descriptor));
  platform::keep_from_children(*static_cast<int*>(descriptor));
}

Id float_type(DType dtype) {
  if (dtype == DType::f64) return Id(H5Tcopy(H5T_IEEE_F64LE));
  Id type(H5Tcopy(H5T_IEEE_F32LE));
  if (dtype == DType::f32) return type;
  const size_t exponent = dtype == DType::f16 ? 5 : 8, mantissa = 15 - exponent;
  check(H5Tset_fields(type, 15, mantissa, exponent, 0, mantissa));
  check(H5Tset_precision(type, 16));
  check(H5Tset_size(type, 2));
  check(H5Tset_ebias(type, (size_t{1} << (exponent - 1)) - 1));
  return type;
}

Id space(const std::vector<hsize_t>& extent, const hsize_t* limit) {
  return Id(H5Screate_simple(static_cast<int>(extent.size()), extent.data(), limit));
}

std::vector<hsize_t> extent_of(hid_t dataset) {
  const Id whole(H5Dget_space(dataset));
  std::vector<hsize_t> extent(check(H5Sget_simple_extent_ndims(whole)));
  check(H5Sget_simple_extent_dims(whole, extent.data(), nullptr));
  if (extent.size() < 2) throw Error("a dataset has no rows");
  return extent;
}

void write_text(hid_t object, const char* name, const std::string& text) {
  const char* pointer = text.c_str();
  write_attribute(object, name, Id(H5Screate(H5S_SCALAR)), &pointer);
}

void write_texts(hid_t object, const char* name, const std::vector<std::string>& texts) {
  std::vector<const char*> pointers(texts.size());
  std::ranges::transform(texts, pointers.begin(), &std::string::c_str);
  write_attribute(object, name, space({texts.size()}), pointers.data());
}

std::string read_text(hid_t object, const char* name) {
  if (check(H5Aexists(object, name)) == 0) throw Error(std::string("it has no attribute ") + name);
  const Id attribute(H5Aopen(object, name, H5P_DEFAULT));
  if (H5Sget_simple_extent_npoints(Id(H5Aget_space(attribute))) != 1)
    throw Error(std::string(name) + " is not one string");
  if (const Id type(H5Aget_type(attribute)); check(H5Tis_variable_str(type)) == 0) {  // as NumPy's bytes are
    if (H5Tget_class(type) != H5T_STRING) throw Error(std::string(name) + " is not one string");
    std::string fixed(H5Tget_size(type), 0);
    check(H5Aread(attribute, type, fixed.data()));
    return fixed.substr(0, fixed.find('\0'));
  }
  char* text = nullptr;
  check(H5Aread(attribute, text_type(), static_cast<void*>(&text)));
  const std::unique_ptr<char, herr_t (*)(void*)> owner(text, H5free_memory);
  if (text && std::strlen(text) > limits::kJsonBytes)
    throw Error(fmt::format("its attribute {} is over the limit of {} bytes", name, limits::kJsonBytes));
  return text ? text : "";
}

}  // namespace firstdiff::hdf5
