#include "harness/trace/dump_folder.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/formats/stored_array.h"
#include "core/json.h"
#include "core/text.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/conventions.h"
#include "harness/trace/dump_arrays.h"
#include "harness/trace/dump_files.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "firstdiff-dump/1";

// Splits "seq.2.logits".
std::pair<std::optional<int>, std::string> split_sequence(const std::string& name) {
  if (name.starts_with("seq.")) {
    int seq = 0;
    const char* end = name.data() + name.size();
    const auto [dot, error] = std::from_chars(name.data() + 4, end, seq);
    if (error == std::errc() && dot != end && *dot == '.') return {seq, {dot + 1, end}};
  }
  return {std::nullopt, name};
}

bool flag_at(const nlohmann::json& object, const char* key, const std::string& origin) {
  const nlohmann::json flag = object.value(key, nlohmann::json(false));
  if (!flag.is_boolean()) throw InputError(origin, fmt::format("\"{}\" must be true or false", key));
  return flag;
}

Rank rank_from_json(const nlohmann::json& given, const std::string& origin) {
  constexpr int kMostRanks = 1024;  // of either kind
  require_keys(given, {"tp", "tp_size", "pp", "pp_size"}, origin);
  const auto place = [&](const std::string& key) {
    const std::string of_size = key + "_size";
    if (given.contains(key) != given.contains(of_size))
      throw InputError(origin, fmt::format("give both \"{}\" and \"{}\", or neither", key, of_size));
    if (!given.contains(key)) return std::pair(0, 1);
    const int index = count_at(given, key, origin), size = count_at(given, of_size, origin);
    if (index >= size || size > kMostRanks) {
      throw InputError(origin,
                       fmt::format("\"{}\" counts from 0 and must be under \"{}\", which is at most {}", key,
                                   of_size, kMostRanks));
    }
    return std::pair(index, size);
  };
  Rank rank;
  std::tie(rank.tp, rank.tp_size) = place("tp");
  std::tie(rank.pp, rank.pp_size) = place("pp");
  return rank;
}

std::vector<StoredArray> list_arrays(const fs::path& file) {
  if (file.extension() == ".safetensors") return list_safetensors(file);
  if (file.extension() == ".npz") return list_npz(file);
  return {file.extension() == ".npy" ? list_npy(file) : list_raw_f32(file)};
}

class DumpFolder : public SentTrace {
 public:
  DumpFolder(fs::path folder, const Mapping& mapping) : folder_(std::move(folder)) {
    read_manifest();
    steps_ = find_steps(folder_, static_cast<int>(header.events.size()));
    for (const auto& [step, path] : steps_) {
      taken_.clear();
      for (const fs::path& file : path.has_extension() ? std::vector{path} : find_arrays(path, mapping)) {
        add_file(step, file, mapping);
      }
    }
  }

  std::unique_ptr<Reader> reader() const override { return arrays_.reader(); }

  fs::path file(std::optional<int> event) const override {
    return event && steps_.contains(*event) ? steps_.at(*event) : manifest_path();
  }

  InputError refusal(size_t i, const std::string& cause) const override {
    return refusal_in(arrays_.file(i), tensors[i].event, cause);
  }

 private:
  static InputError refusal_in(const fs::path& file, int step, const std::string& cause) {
    const char* assumed = file.extension() == ".bin" ? ", read as float32" : "";
    return {file, fmt::format("step {}{}: {}", step, assumed, cause)};
  }

  fs::path manifest_path() const { return folder_ / "manifest.json"; }

  void read_manifest() {
    const std::string path = manifest_path();
    const nlohmann::json manifest = read_json_file(path);
    if (const std::string format = text_at(manifest, "format", path); format != kFormat) {
      throw InputError(
          path, fmt::format("format \"{}\" is not known; this release reads {}", printable(format), kFormat));
    }
    require_keys(manifest,
                 {"format", "engine", "device", "precision", "conventions", "rank", "unfinished", "steps"},
                 path);
    if (!manifest.contains("precision")) throw InputError(path, "\"precision\" is missing");
    header.engine = manifest.contains("engine") ? text_at(manifest, "engine", path) : "unnamed engine";
    if (manifest.contains("device")) header.device = text_at(manifest, "device", path);
    header.kernels = "unknown";
    header.precision = Precision::parse(manifest["precision"], path + ": precision");
    header.conventions = conventions_at(manifest, path);
    header.scenario = fs::canonical(folder_).filename();

    if (manifest.contains("rank")) header.rank = rank_from_json(manifest["rank"], path + ": rank");

    for (nlohmann::json entry : steps_at(manifest, path)) {
      const std::string origin = fmt::format("{}: step {}", path, header.events.size());
      const bool inner = entry.is_object() && flag_at(entry, "inner", origin);
      if (entry.is_object()) entry.erase("inner");
      Event& event = header.events.emplace_back(event_from_json(entry, origin));
      event.step = header.steps;
      event.inner = inner;
      if (!inner) ++header.steps;
    }
    // A planned step that never came makes the trace partial.
    if (flag_at(manifest, "unfinished", path) || (!header.events.empty() && header.events.back().inner))
      ++header.steps;
  }

  void add_file(int step, const fs::path& file, const Mapping& mapping) {
    arrays_.add_file(file);
    for (const StoredArray& array : list_arrays(file)) {
      try {
        add_array(step, array, mapping);
      } catch (const InputError& error) {
        throw refusal_in(file, step, error.what());
      }
    }
  }

  void add_array(int step, StoredArray array, const Mapping& mapping) {
    if (array.name.size() > limits::kNameBytes) {
      throw InputError(
          fmt::format("{} is over the limit of {} bytes", quote(array.name), limits::kNameBytes));
    }
    const auto [prefix, name] = split_sequence(array.name);
    if (mapping.ignores(name) || mapping.ignores(array.name)) return;
    if (!array.unreadable_type.empty()) {
      throw InputError(
          fmt::format("{} has type {}, which is not a floating-point type that can be read; "
                      "convert it to float32, or list it under \"ignore\" in {}",
                      printable(name), array.unreadable_type, Mapping::kFile));
    }
    const Op& op = header.events[step].op;
    if (!prefix && op.pieces.size() > 1) {
      throw InputError(quote(name) + " needs a prefix such as 'seq.0.', since the step is a batch");
    }
    const SentTensor tensor{step, prefix.value_or(op.seq), mapping.tensors(name), array.shape};
    for (const TensorId id : tensor.joint.parts) {
      header.taps.note(id, step, array.tapped_at);
      const auto [taken, fresh] = taken_.try_emplace({tensor.seq, id}, tensors.size());
      if (fresh) continue;
      const size_t other = taken->second;
      throw InputError(fmt::format("{} is there twice: as {}, and as {} in {}", name_of(id),
                                   quote(array.name), quote(arrays_.name(other)),
                                   printable(arrays_.file(other).filename().string())));
    }
    tensors.push_back(tensor);
    array.tapped_at = {};  // The header has it once, for any number of steps.
    arrays_.add(array);
  }

  fs::path folder_;
  std::map<int, fs::path> steps_;
  DumpArrays arrays_;  // one for each of `tensors`
  std::map<std::pair<int, TensorId>, size_t>
      taken_;  // in the step that is being listed, by sequence and name
};

}  // namespace

std::shared_ptr<const SentTrace> read_dump_folder(const fs::path& folder, const Mapping& mapping) {
  return std::make_shared<DumpFolder>(folder, mapping);
}

std::unique_ptr<Trace> open_dump_folder(const fs::path& folder, const MappedModel& model) {
  Mapping mapping(model);
  mapping.lay_over_file_in(folder);
  const auto sent = read_dump_folder(folder, mapping);
  return std::make_unique<ArrangedTrace>(sent, mapping, whole_shares(*sent, model.table));
}

}  // namespace firstdiff
