#include "tests/llama/ggml_library.h"

#include <dlfcn.h>

#include <map>
#include <stdexcept>

#include "tests/core/gguf_blocks.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

template <class Signature>
Signature* as_function(void* symbol) {
  if (!symbol) throw std::runtime_error("this ggml lacks a function that the tests call");
  return reinterpret_cast<Signature*>(symbol);
}

}  // namespace

int ggml_number(DType dtype) {
  std::map<DType, int> numbers{{DType::f32, 0}, {DType::f16, 1}, {DType::bf16, 30}};
  for (const GgufType& type : kGgufTypes) numbers[type.dtype] = type.number;
  return numbers.at(dtype);
}

GgmlLibrary::GgmlLibrary(const std::filesystem::path& file) : handle_(dlopen(file.c_str(), RTLD_LAZY)) {}

const GgmlLibrary& GgmlLibrary::of_engine() {
  static const GgmlLibrary kLibrary(build_dir() / "lib/firstdiff/llama.cpp.so");
  if (!kLibrary.handle_) throw std::runtime_error("the llama.cpp engine does not load");
  return kLibrary;
}

const GgmlLibrary& GgmlLibrary::for_quantising(DType dtype) {
  static const GgmlLibrary kLibrary(std::filesystem::path(FIRSTDIFF_LLAMA) / "lib/libggml-base.so");
  return kLibrary.has(dtype) ? kLibrary : of_engine();
}

std::string GgmlLibrary::version() const {
  return as_function<const char*()>(dlsym(handle_, "ggml_version"))();
}

// It is the type's `to_float`. A ggml that lacks the type may abort if it is asked by number.
void* GgmlLibrary::decoder(DType dtype) const {
  std::string name = "dequantize_row_" + std::string(info(dtype).name);
  if (name.ends_with("_k")) name.back() = 'K';
  return handle_ ? dlsym(handle_, name.c_str()) : nullptr;
}

std::vector<double> GgmlLibrary::decode(DType dtype, std::span<const std::byte> blocks) const {
  std::vector<float> values(values_in(dtype, blocks));
  as_function<void(const void*, float*, int64_t)>(decoder(dtype))(blocks.data(), values.data(),
                                                                  std::ssize(values));
  return {values.begin(), values.end()};
}

Tensor GgmlLibrary::quantise(const TensorView& weights, DType dtype) const {
  const std::vector<double> exact = weights.values();
  const int64_t columns = weights.shape.back();
  const std::vector<float> values(exact.begin(), exact.end()), importance(columns, 1);
  Tensor result{dtype, weights.shape, std::vector<std::byte>(byte_size(dtype, std::ssize(values)))};
  const auto chunk = as_function<size_t(int, const float*, void*, int64_t, int64_t, int64_t, const float*)>(
      dlsym(handle_, "ggml_quantize_chunk"));
  const size_t written = chunk(ggml_number(dtype), values.data(), result.bytes.data(), 0,
                               std::ssize(values) / columns, columns, importance.data());
  if (written != result.bytes.size()) throw std::runtime_error("ggml's blocks have another size");
  return result;
}

}  // namespace firstdiff::test
