#include "harness/trace/dump_folder.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/safetensors.h"
#include "core/json.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "firstdiff-dump/1";

// Splits "seq.2.logits". A name with no such prefix belongs to the step's own sequence.
std::pair<int, std::string> split_sequence(const std::string& name, const Op& op) {
  int seq = 0;
  if (name.starts_with("seq.")) {
    const char* end = name.data() + name.size();
    const auto [dot, error] = std::from_chars(name.data() + 4, end, seq);
    if (error == std::errc() && dot != end && *dot == '.') return {seq, {dot + 1, end}};
  }
  if (op.pieces.size() > 1)
    throw InputError(fmt::format("'{}' needs a prefix such as 'seq.0.', since the step is a batch", name));
  return {op.seq, name};
}

class DumpFolder : public Trace {
 public:
  DumpFolder(fs::path folder, const StageTable& table) : folder_(std::move(folder)) {
    read_manifest();
    for (int step = 0; step < header_.steps; ++step) {
      if (fs::exists(path_of(step))) read_step(step, table);
    }
    if (fs::exists(path_of(header_.steps))) {
      throw InputError(path_of(header_.steps),
                       fmt::format("the manifest lists only {} steps, counted from 0", header_.steps));
    }
  }

  Tensor read(const TensorKey& key) const override { return Tensor::copy_of(views_.at(key)); }
  fs::path file(std::optional<int> event) const override { return path_of(event); }

 private:
  fs::path path_of(std::optional<int> step) const {
    return folder_ / (step ? fmt::format("{}.safetensors", *step) : "manifest.json");
  }

  void read_manifest() {
    const std::string path = path_of({});
    const nlohmann::json manifest = read_json_file(path);
    if (text_at(manifest, "format", path) != kFormat) {
      throw InputError(path, fmt::format("format {} is not known; this release reads {}",
                                         manifest["format"].dump(), kFormat));
    }
    require_keys(manifest, {"format", "engine", "device", "precision", "steps"}, path);
    if (!manifest.contains("precision")) throw InputError(path, "\"precision\" is missing");
    header_.engine = manifest.contains("engine") ? text_at(manifest, "engine", path) : "unnamed engine";
    if (manifest.contains("device")) header_.device = text_at(manifest, "device", path);
    header_.kernels = "unknown";
    header_.precision = Precision::parse(manifest["precision"], path + ": precision");
    header_.scenario = fs::canonical(folder_).filename();
    for (const auto& step : list_at(manifest, "steps", path)) {
      header_.events.push_back(event_from_json(step, fmt::format("{}: step {}", path, header_.steps)));
      header_.events.back().step = header_.steps++;
    }
  }

  void read_step(int step, const StageTable& table) {
    const SafetensorsFile file = read_safetensors(path_of(step));
    storage_.push_back(file.storage);
    try {
      for (const auto& [name, dtype] : file.unreadable) {
        throw InputError(fmt::format("{} has type {}, which is not a floating-point type", name, dtype));
      }
      for (const auto& [full_name, view] : file.tensors) {
        const auto [seq, name] = split_sequence(full_name, header_.events[step].op);
        const TensorKey key{step, seq, stage_named(name, table).id};
        if (!views_.emplace(key, view).second) throw InputError(fmt::format("{} is there twice", name));
        shapes_[key] = view.shape;
      }
    } catch (const InputError& error) {
      throw InputError(path_of(step), error.what());
    }
  }

  fs::path folder_;
  std::vector<std::shared_ptr<const void>> storage_;
  std::map<TensorKey, TensorView> views_;
};

}  // namespace

std::unique_ptr<Trace> open_dump_folder(const fs::path& folder, const StageTable& table) {
  return std::make_unique<DumpFolder>(folder, table);
}

}  // namespace firstdiff
