#include "tests/core/edit.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "core/error.h"
#include "core/formats/safetensors.h"
#include "tests/support/oracle.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using nlohmann::json;

uint32_t gguf_type(const json& value) {
  if (value.is_array()) return 9;
  if (value.is_string()) return 8;
  if (value.is_boolean()) return 7;
  return value.is_number_float() ? 12 : 11;
}

std::string gguf_value(const json& value) {
  if (value.is_string()) return gguf_string(value);
  if (value.is_boolean()) return bytes_of(value.get<bool>());
  if (value.is_number_float()) return bytes_of(value.get<double>());
  if (value.is_number()) return bytes_of(value.get<int64_t>());
  std::string bytes = bytes_of(value.empty() ? 0 : gguf_type(value[0]), uint64_t{value.size()});
  for (const json& item : value) bytes += gguf_value(item);
  return bytes;
}

void align(std::string& bytes) { bytes.resize((bytes.size() + 31) / 32 * 32); }

// An f64 tensor is written as I64, so that tests have a type that cannot be read.
std::string gguf_file(const Checkpoint& checkpoint) {
  const std::map<DType, uint32_t> types{{DType::f32, 0},   {DType::f16, 1},  {DType::q4_k, 12},
                                        {DType::q6_k, 14}, {DType::f64, 27}, {DType::bf16, 30}};
  std::string header = "GGUF" + bytes_of(uint32_t{3}, uint64_t{checkpoint.tensors.size()},
                                         uint64_t{checkpoint.settings->size()});
  for (const auto& item : checkpoint.settings->items()) {
    header += gguf_string(item.key()) + bytes_of(gguf_type(item.value())) + gguf_value(item.value());
  }
  std::string data;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const TensorView& view = tensor.view;
    header += gguf_string(name) + bytes_of(static_cast<uint32_t>(view.shape.size()));
    for (auto size = view.shape.rbegin(); size != view.shape.rend(); ++size) header += bytes_of(*size);
    header += bytes_of(types.at(view.dtype), uint64_t{data.size()});
    data.append(reinterpret_cast<const char*>(view.bytes.data()), view.bytes.size());
    align(data);
  }
  align(header);
  return header + data;
}

}  // namespace

Edit::Edit(const std::string& oracle_name) {
  const std::filesystem::path path = oracle(oracle_name).model;
  checkpoint_ = path.extension() == ".gguf" ? read_gguf(path) : read_hf_folder(path);
}

Edit& Edit::set(const std::string& patch) {
  json settings = *checkpoint_.settings;
  settings.merge_patch(json::parse(patch));
  checkpoint_.settings = std::make_shared<json>(std::move(settings));
  return *this;
}

Edit& Edit::put(const std::string& name, const Shape& shape, double value, DType dtype) {
  return put(name, Tensor::from_values(dtype, shape, std::vector<double>(element_count(shape), value)));
}

Edit& Edit::put(const std::string& name, Tensor tensor) {
  const auto kept = std::make_shared<Tensor>(std::move(tensor));
  checkpoint_.storage.push_back(kept);
  checkpoint_.tensors[name] = {kept->view()};
  return *this;
}

Edit& Edit::rename(const std::string& prefix, const std::string& with) {
  std::map<std::string, StoredTensor> renamed;
  for (const auto& [name, tensor] : checkpoint_.tensors)
    renamed[name.starts_with(prefix) ? with + name.substr(prefix.size()) : name] = tensor;
  checkpoint_.tensors = std::move(renamed);
  return *this;
}

Edit& Edit::fuse(const std::string& name, const std::vector<std::string>& parts) {
  const TensorView first = checkpoint_.tensors.at(parts.at(0)).view;
  Tensor fused{first.dtype, first.shape};
  fused.shape[0] = 0;
  for (const std::string& part : parts) {
    const TensorView view = checkpoint_.tensors.at(part).view;
    fused.shape[0] += view.shape[0];
    fused.bytes.insert(fused.bytes.end(), view.bytes.begin(), view.bytes.end());
    remove(part);
  }
  return put(name, std::move(fused));
}

Edit& Edit::set_null(const std::string& pointer) {
  json settings = *checkpoint_.settings;
  settings[json::json_pointer(pointer)] = nullptr;
  checkpoint_.settings = std::make_shared<json>(std::move(settings));
  return *this;
}

Edit& Edit::remove(const std::string& name) {
  if (checkpoint_.tensors.erase(name) == 0) throw std::invalid_argument("no tensor " + name);
  return *this;
}

std::filesystem::path Edit::write() {
  if (checkpoint_.format == Format::gguf) {
    std::filesystem::remove(dir_.path() / "model.gguf");  // an earlier load may still map it
    write_file(dir_.path() / "model.gguf", gguf_file(checkpoint_));
    return dir_.path() / "model.gguf";
  }
  std::map<std::string, TensorView> views;
  for (const auto& [name, tensor] : checkpoint_.tensors) views[name] = tensor.view;
  std::filesystem::remove(dir_.path() / "model.safetensors");  // an earlier load may still map it
  write_safetensors(dir_.path() / "model.safetensors", views);
  write_file(dir_.path() / "config.json", checkpoint_.settings->dump());
  return dir_.path();
}

std::string Edit::error() {
  return input_error([this] { load(); });
}

std::string input_error(const std::function<void()>& call) {
  try {
    call();
  } catch (const InputError& error) {
    std::string message = error.what();
    if (std::ranges::any_of(message, [](unsigned char c) { return c < 0x20 || c == 0x7f; })) {
      throw std::logic_error("a control character in: " + message);
    }
    return message;
  }
  return "no error";
}

}  // namespace firstdiff::test
