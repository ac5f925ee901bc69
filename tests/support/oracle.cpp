#include "tests/support/oracle.h"

#include <hdf5.h>

#include <stdexcept>

#include "tests/support/support.h"

namespace firstdiff::test {

namespace fs = std::filesystem;

std::vector<Oracle> oracles() {
  std::vector<Oracle> found;
  for (const fs::path& folder : data_folders("oracles")) {
    const std::string name = folder.filename();
    if (!fs::exists(folder / "expected.h5")) continue;
    const fs::path gguf = folder / "model.gguf";
    found.push_back({name, fs::exists(gguf) ? gguf : folder, folder / "expected.h5"});
  }
  return found;
}

Oracle oracle(const std::string& name) {
  for (const Oracle& each : oracles()) {
    if (each.name == name) return each;
  }
  throw std::runtime_error("no oracle named " + name);
}

std::vector<double> read_dataset(const fs::path& file, const std::string& name) {
  const hid_t h5 = H5Fopen(file.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
  const hid_t dataset = H5Dopen2(h5, name.c_str(), H5P_DEFAULT);
  if (dataset < 0) throw std::runtime_error(file.string() + " has no dataset " + name);
  const hid_t space = H5Dget_space(dataset);
  std::vector<double> values(H5Sget_simple_extent_npoints(space));
  const herr_t status = H5Dread(dataset, H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data());
  H5Sclose(space);
  H5Dclose(dataset);
  H5Fclose(h5);
  if (status < 0) throw std::runtime_error("cannot read " + name + " of " + file.string());
  return values;
}

std::map<std::string, Dataset> read_group(const fs::path& file, const std::string& group) {
  std::map<std::string, Dataset> found;
  const auto visit = [](hid_t parent, const char* name, const H5L_info_t*, void* into) -> herr_t {
    const hid_t object = H5Oopen(parent, name, H5P_DEFAULT);
    if (H5Iget_type(object) == H5I_DATASET) {
      const hid_t type = H5Dget_type(object);
      (*static_cast<decltype(found)*>(into))[name].is_float64 = H5Tequal(type, H5T_IEEE_F64LE) > 0;
      H5Tclose(type);
    }
    return H5Oclose(object);
  };
  const hid_t h5 = H5Fopen(file.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
  const herr_t status =
      H5Lvisit_by_name(h5, group.c_str(), H5_INDEX_NAME, H5_ITER_INC, visit, &found, H5P_DEFAULT);
  H5Fclose(h5);
  if (status < 0)
    throw std::runtime_error(file.string() + " has no group " + group + "; see fixtures/README.md");
  for (auto& [name, dataset] : found) dataset.values = read_dataset(file, fs::path(group) / name);
  return found;
}

}  // namespace firstdiff::test
