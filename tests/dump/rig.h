// Writes dump folders in every form, from the tensors of fixtures/dumps.
#pragma once

#include <gmock/gmock.h>
#include <zlib.h>

#include <functional>

#include "core/error.h"
#include "core/formats/safetensors.h"
#include "core/temp_dir.h"
#include "harness/jobs/check.h"
#include "reference/schema.h"
#include "tests/support/on_model.h"
#include "tests/support/rows.h"
#include "tests/support/support.h"

namespace firstdiff::test {

namespace fs = std::filesystem;
using Tensors = std::map<std::string, Tensor>;
using Members = std::vector<std::pair<std::string, std::string>>;

inline std::string little(uint64_t value, size_t size) {
  return {reinterpret_cast<const char*>(&value), size};
}

inline std::string deflated_bytes(const std::string& text) {
  uLongf size = compressBound(text.size());
  std::string out(size, 0);
  compress2(reinterpret_cast<Bytef*>(out.data()), &size, reinterpret_cast<const Bytef*>(text.data()),
            text.size(), 1);
  return out.substr(2, size - 6);  // without zlib's own header and checksum
}

inline std::string bytes_of(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()};
}

inline std::string npy(const std::string& header, const std::string& values, int version = 1) {
  return "\x93NUMPY" + little(version, 2) + little(header.size() + 1, version == 1 ? 2 : 4) + header + "\n" +
         values;
}

inline std::string npy(const Tensor& tensor, int version = 1) {
  std::string header = "{'descr': '<f" + std::to_string(byte_size(tensor.dtype, 1));
  header += "', 'fortran_order': False, 'shape': (";
  for (const int64_t size : tensor.shape) header += std::to_string(size) + ", ";
  return npy(header + "), }", bytes_of(tensor), version);
}

inline std::string zip(const Members& members, bool deflated, bool wide = false) {
  const auto narrow = [&](uint64_t value, size_t size) { return little(wide ? UINT64_MAX : value, size); };
  std::string file, directory;
  const auto add = [&](const std::string& name, const std::string& content) {
    const std::string packed = deflated ? deflated_bytes(content) : content;
    const uLong crc = crc32(0, reinterpret_cast<const Bytef*>(content.data()), content.size());
    const std::string extra = wide ? little(1, 2) + little(24, 2) + little(content.size(), 8) +
                                         little(packed.size(), 8) + little(file.size(), 8)
                                   : "";
    const std::string common = little(45, 4) + little(deflated ? 8 : 0, 6) + little(crc, 4) +
                               narrow(packed.size(), 4) + narrow(content.size(), 4) + little(name.size(), 2) +
                               little(extra.size(), 2);
    directory +=
        "PK\1\2" + little(45, 2) + common + std::string(10, 0) + narrow(file.size(), 4) + name + extra;
    file += "PK\3\4" + common + name + extra + packed;
  };
  for (const auto& [name, content] : members) add(name, content);
  const size_t count = members.size(), start = file.size(), size = directory.size();
  file += directory;
  if (wide) {
    file += "PK\6\6" + little(44, 8) + std::string(12, 0) + little(count, 8) + little(count, 8) +
            little(size, 8) + little(start, 8) + "PK\6\7" + little(0, 4) + little(start + size, 8) +
            little(1, 4);
  }
  return file + "PK\5\6" + little(0, 4) + narrow(count, 2) + narrow(count, 2) + narrow(size, 4) +
         narrow(start, 4) + little(0, 2);
}

inline void write_step(const fs::path& path, const Tensors& tensors) {
  std::map<std::string, TensorView> views;
  for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
  write_safetensors(path, views);
}

// The same values with axis i taken from axis order[i].
inline Tensor reorder(const Tensor& tensor, const std::vector<int>& order) {
  const std::vector<double> values = tensor.view().values();
  std::vector<double> moved(values.size());
  Shape shape, index(order.size());
  for (const int axis : order) shape.push_back(tensor.shape[axis]);
  for (size_t from = 0; from < values.size(); ++from) {
    size_t rest = from, to = 0;
    for (size_t axis = order.size(); axis-- > 0; rest /= tensor.shape[axis])
      index[axis] = rest % tensor.shape[axis];
    for (const int axis : order) to = to * tensor.shape[axis] + index[axis];
    moved[to] = values[from];
  }
  return Tensor::from_values(tensor.dtype, shape, moved);
}

class Dump : public testing::Test {
 protected:
  static constexpr int kSteps = 5;

  static fs::path fixture(const std::string& name) { return fixtures_dir() / "dumps" / name; }
  static Tensors tensors_of(int step, const std::string& name = "clean_fp32");

  void SetUp() override;
  // Writes every step of clean_fp32 as safetensors, with each tensor changed by `edit`.
  void rewrite(const std::function<void(std::string& name, Tensor& tensor)>& edit) const;
  void set_mapping(const std::string& text) const { write_file(folder / "mapping.json", text); }

  std::unique_ptr<Trace> open() const { return open_trace(folder, table); }
  ScenarioResult check() const { return check_trace(model, *open(), {.impact = false}); }
  void expect_values_of(const std::string& name) const;
  std::string refusal() const;  // the message with which opening or reading fails

  const Model model = load_model(fixture("model"));
  const Schema table = reference::schema_of(model);
  const TempDir temp;
  const fs::path folder = temp.path() / "my dümp";  // starts with the manifest of clean_fp32 alone
};

inline Tensors Dump::tensors_of(int step, const std::string& name) {
  const SafetensorsFile file = read_safetensors(fixture(name) / (std::to_string(step) + ".safetensors"));
  Tensors tensors;
  for (const auto& [key, view] : file.tensors) tensors[key] = Tensor::copy_of(view);
  return tensors;
}

inline void Dump::SetUp() {
  fs::create_directory(folder);
  write_file(folder / "manifest.json", read_file(fixture("clean_fp32") / "manifest.json"));
}

inline void Dump::rewrite(const std::function<void(std::string&, Tensor&)>& edit) const {
  for (int step = 0; step < kSteps; ++step) {
    Tensors edited;
    for (auto& [original, tensor] : tensors_of(step)) {
      std::string name = original;
      edit(name, tensor);
      edited[name] = std::move(tensor);
    }
    write_step(folder / (std::to_string(step) + ".safetensors"), edited);
  }
}

inline void Dump::expect_values_of(const std::string& name) const {
  const auto trace = open();
  size_t count = 0;
  for (int step = 0; step < kSteps; ++step) {
    for (const auto& [key, tensor] : tensors_of(step, name)) {
      const Tensor read = trace->read({step, 0, stage_named(key, table).id});
      ASSERT_TRUE(read.view().values() == tensor.view().values()) << key << " of step " << step;
      ++count;
    }
  }
  EXPECT_EQ(trace->shapes().size(), count);
  expect_parts_and_changes_to_fit_the_whole(*trace);
}

inline std::string Dump::refusal() const {
  try {
    const auto trace = open();
    for (const auto& [key, shape] : trace->shapes()) trace->read(key);
  } catch (const InputError& error) {
    const std::string message = error.what(), prefix = folder.string() + "/";
    EXPECT_THAT(message, testing::StartsWith(prefix));
    EXPECT_EQ(message.find('\n'), std::string::npos);
    return message.substr(prefix.size());
  }
  return "accepted";
}

}  // namespace firstdiff::test
