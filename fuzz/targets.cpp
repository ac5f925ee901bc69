#include "fuzz/targets.h"

#include <fmt/format.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/safetensors.h"
#include "core/formats/stored_array.h"
#include "core/json.h"
#include "core/model/gguf_scales.h"
#include "core/model/inventory.h"
#include "core/model/quantised_folder.h"
#include "harness/result/waiver.h"
#include "harness/scenario/scenario.h"
#include "harness/trace/dump_folder.h"
#include "harness/trace/run_json.h"
#include "reference/schema.h"
#include "tests/core/made_folder.h"
#include "tests/support/support.h"

namespace firstdiff::fuzz {
namespace {

namespace fs = std::filesystem;
using test::write_file;

constexpr int kVocab = 512;
constexpr int64_t kLargestArray = 1 << 22;  // that is also read

struct Input {
  explicit Input(std::string_view text) {
    if (text.empty()) throw InputError("the input is empty");
    kind = text[0];
    text.remove_prefix(1);
    for (size_t end = 0; files.size() < 2 && (end = text.find(kNextFile)) != std::string_view::npos;) {
      files.emplace_back(text.substr(0, end));
      text.remove_prefix(end + kNextFile.size());
    }
    files.emplace_back(text);
  }

  char kind;
  std::vector<std::string> files;
};

// Decodes a part of a line in both ways, which must agree.
void use_line(const TensorView& tensor, int64_t line, int64_t first, int64_t count) {
  std::vector<double> values(count);
  tensor.decode(line, first, values);
  if (!tensor.quantisation()) return;
  std::vector<QuantisedValue> factors(count);
  tensor.take_apart(line, first, factors);
  for (int64_t i = 0; i < count; ++i) {
    const QuantisedValue& each = factors[i];
    const double allowed = 1e-6 * (std::abs(each.scale * each.level) + std::abs(each.offset)) + 1e-37;
    if (std::isfinite(values[i]) && std::abs(values[i] - each.value()) > allowed)
      throw std::logic_error("a value is not the product of its factors");
  }
}

void use(const TensorView& tensor) {
  if (tensor.codec)
    return use_line(tensor, element_count(tensor.shape) / tensor.shape.back() - 1, 0, tensor.shape.back());
  const int64_t block = info(tensor.dtype).block_elements;
  if (std::ssize(tensor.bytes) != byte_size(tensor.dtype, element_count(tensor.shape)))
    throw std::logic_error("a tensor's bytes do not fit its shape");
  if (!tensor.bytes.empty())
    use_line({tensor.dtype, {block}, tensor.bytes.last(byte_size(tensor.dtype, block))}, 0, 0, block);
}

void use(const fs::path& file, const std::vector<StoredArray>& arrays) {
  for (const StoredArray& array : arrays) {
    if (array.unreadable_type.empty() && array.extent.size <= kLargestArray)
      use(read_array(file, array).view());
  }
}

void use(const std::vector<Event>& events) {
  History history(kVocab, [](int event, int) { return event % 2 == 0; });
  for (const Event& event : events) history.add(event);
}

std::string safetensors_of(const std::string& header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header +
         std::string(1 << 15, '<');
}

// Writes over the start of a file that is otherwise `fill`, which is much faster than writing all of it.
void write_with_data(const fs::path& file, std::string header, char fill) {
  constexpr size_t kHeaderBytes = 1 << 15, kFileBytes = 1 << 20;
  if (!fs::exists(file)) write_file(file, std::string(kFileBytes, fill));
  header.resize(kHeaderBytes, fill);
  std::fstream(file, std::ios::in | std::ios::out | std::ios::binary) << header;
}

// If the first byte is one of two, the first file is a header, and that byte fills its data.
void read_gguf_input(std::string_view text, const fs::path& scratch) {
  const Input input(text);
  const char fill = input.kind == '\x3c' || input.kind == '\xbc' ? input.kind : '\0';
  const size_t count = input.files.size();
  const auto part = [&](size_t i) {
    return scratch / fmt::format("{:d}-{:05}-of-{:05}.gguf", fill, i + 1, count);
  };
  if (fill != 0) write_with_data(part(0), input.files[0], fill);
  for (size_t i = fill != 0 ? 1 : 0; i < count; ++i) write_file(part(i), input.files[i]);
  const Model model = load_model(part(0));
  use(model.embedding);
  const Inventory inventory = read_inventory(part(0));
  for (const NamedTensor& tensor : inventory.tensors) use(tensor.view);
  const Schema table = reference::schema_of(model);
}

// A link to each file of a Hugging Face folder, but for one that is replaced.
void load_with(const std::string& name, const Input& input, const fs::path& scratch) {
  static std::map<std::string, std::vector<fs::path>> known;
  std::vector<fs::path>& models = known[name];
  if (models.empty()) models = oracles_with(name);
  const fs::path& original = models[(input.files.size() > 1 ? input.files[1].size() : 0) % models.size()];
  const fs::path folder = scratch / (original.filename() += name);
  if (fs::create_directory(folder)) {
    for (const auto& entry : fs::directory_iterator(original))
      fs::create_symlink(entry, folder / entry.path().filename());
  }
  write_file(folder / name, input.files[0]);
  const Schema table = reference::schema_of(load_model(folder));
}

void read_safetensors_input(std::string_view text, const fs::path& scratch) {
  const Input input(text);
  if (input.kind == 'c') return load_with("config.json", input, scratch);
  if (input.kind == 'i') return load_with("model.safetensors.index.json", input, scratch);
  const fs::path file = scratch / "file";
  write_file(file, input.kind == 'h' ? safetensors_of(input.files[0]) : input.files[0]);
  const SafetensorsFile whole = read_safetensors(file);
  for (const auto& [name, tensor] : whole.tensors) use(tensor);
  use(file, list_safetensors(file));
}

// The first byte chooses a type, and the rest is its blocks.
void read_blocks(std::string_view text) {
  if (text.empty()) throw InputError("there is no type");
  const auto dtype = static_cast<DType>(static_cast<uint8_t>(text[0]) % kDTypeCount);
  const int64_t count = (std::ssize(text) - 1) / info(dtype).block_bytes * info(dtype).block_elements;
  const auto bytes = std::as_bytes(std::span(text)).subspan(1, byte_size(dtype, count));
  const std::vector<std::byte> own(bytes.begin(), bytes.end());
  use_line({dtype, {count}, own}, 0, 0, count);
}

// Gives a tensor the type of GGUF that it names, if it has whole blocks of that.
void take_as_gguf(Checkpoint& file) {
  for (auto& [name, tensor] : file.tensors) {
    TensorView& view = tensor.view;
    for (int type = 0; type < kDTypeCount && !view.shape.empty(); ++type) {
      const auto dtype = static_cast<DType>(type);
      const int64_t size = byte_size(dtype, element_count(view.shape));
      if (info(dtype).name != tensor.unreadable_type || view.shape.back() % info(dtype).block_elements != 0 ||
          size == 0 || size > std::ssize(view.bytes))
        continue;
      tensor = {{dtype, view.shape, view.bytes.last(size)}};
    }
  }
}

// A config.json or GGUF's keys, and the tensors as made_folder takes them.
void read_quantised_input(std::string_view text, const fs::path& /*scratch*/) {
  Input input(text);
  if (input.kind == 'b') return read_blocks(text.substr(1));
  input.files.resize(2, "{}");
  Checkpoint folder;
  try {
    folder = test::made_folder(input.files[0], parse_json(input.files[1], "tensors"));
  } catch (const nlohmann::json::exception&) {
    throw InputError("the tensors are not described");
  }
  if (!folder.settings->is_object()) throw InputError("the settings are no object");
  if (input.kind == 'g') take_as_gguf(folder);
  input.kind == 'g' ? loader::join_gguf_scales(folder) : loader::join_quantised_tensors(folder);
  for (const auto& [name, tensor] : folder.tensors) {
    const TensorView& view = tensor.view;
    if (!view.codec || element_count(view.shape) == 0) continue;
    const int64_t width = view.shape.back(), lines = element_count(view.shape) / width;
    for (int64_t line = 0; line < lines; line += 1 + lines / 8) {
      const int64_t first = input.kind == 'g' ? 0 : line % width;
      use_line(view, line, first, width - first);
    }
    use(view);
  }
}

void read_numpy_input(std::string_view text, const fs::path& scratch) {
  const Input input(text);
  const fs::path file = scratch / "file";
  write_file(file, input.files[0]);
  use(file, input.kind == 'z' ? list_npz(file) : std::vector{list_npy(file)});
}

void read_scenario_input(const std::string& text, const fs::path& file) {
  write_file(file, text);
  const Scenario scenario = read_scenario(file, kVocab);
  write_file(file, to_json_text(scenario));
  if (read_scenario(file, kVocab).steps != scenario.steps)
    throw std::logic_error("a scenario changed on its way back");
}

// A manifest, a mapping, and the header of step 0.
void read_dump_input(Input input, const fs::path& folder) {
  static const Model model = load_model(test::fixtures_dir() / "dumps" / "model");
  static const Schema table = reference::schema_of(model);
  input.files.resize(3, "{}");
  fs::create_directory(folder);
  write_file(folder / "manifest.json", input.files[0]);
  write_file(folder / "mapping.json", input.files[1]);
  write_file(folder / "0.safetensors", safetensors_of(input.files[2]));
  const auto trace = open_dump_folder(folder, {input.kind == 'd' ? &table : nullptr});
  for (const auto& [key, shape] : trace->shapes()) {
    const Tensor tensor = trace->read(key);
    if (tensor.shape != shape) throw std::logic_error("a tensor does not have the shape that was listed");
    use(tensor.view());
  }
  use(trace->header().events);
}

void read_text_input(std::string_view text, const fs::path& scratch) {
  const Input input(text);
  if (input.kind == 's') {
    read_scenario_input(input.files[0], scratch / "scenario.json");
  } else if (input.kind == 'd' || input.kind == 'e') {
    read_dump_input(input, scratch / "dump");
  } else if (input.kind == 'w') {
    parse_waivers(parse_json(input.files[0], "waivers"), "waivers");
  } else if (input.kind == 'r') {
    TraceHeader header;
    parse_run(input.files[0], "run", header);
    run_to_json_text(header);
    use(header.events);
  } else {
    Precision::parse(parse_json(input.files[0], "precision"), "precision");
  }
}

}  // namespace

const std::vector<Target>& targets() {
  static const std::vector<Target> all{{"gguf", read_gguf_input, gguf_seeds},
                                       {"safetensors", read_safetensors_input, safetensors_seeds},
                                       {"quantised", read_quantised_input, quantised_seeds},
                                       {"numpy", read_numpy_input, numpy_seeds},
                                       {"texts", read_text_input, text_seeds}};
  return all;
}

}  // namespace firstdiff::fuzz
