// Altered copies of the stored checkpoints.
#pragma once

#include <functional>
#include <string>

#include "core/formats/checkpoint.h"
#include "core/model/model.h"
#include "core/temp_dir.h"

namespace firstdiff::test {

class Edit {
 public:
  explicit Edit(const std::string& oracle_name);
  explicit Edit(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {}

  // Merges a JSON object into the settings; a null removes its key.
  Edit& set(const std::string& patch);
  Edit& put(const std::string& name, const Shape& shape, double value = 1, DType dtype = DType::f32);
  Edit& put(const std::string& name, Tensor tensor);
  Edit& rename(const std::string& prefix, const std::string& with);  // every tensor that starts with it
  // Joins the rows of `parts` as one tensor.
  Edit& fuse(const std::string& name, const std::vector<std::string>& parts);
  Edit& set_null(const std::string& pointer);  // a JSON pointer, such as /text_config/head_dim
  Edit& remove(const std::string& name);

  // Writes the model in the oracle's format, and returns its path.
  std::filesystem::path write();
  Model load() { return load_model(write()); }
  std::string error();

 private:
  TempDir dir_;
  Checkpoint checkpoint_;
};

// The message of the InputError that `call` throws, which is checked to be one printable line.
std::string input_error(const std::function<void()>& call);

// The bytes of little-endian numbers, and of a GGUF string.
template <class... Numbers>
std::string bytes_of(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof numbers) + ...);
}
inline std::string gguf_string(const std::string& text) { return bytes_of(uint64_t{text.size()}) + text; }

}  // namespace firstdiff::test
