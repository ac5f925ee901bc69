#include "harness/adapters/llama/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "core/error.h"
#include "harness/adapters/llama/types.h"
#include "reference/linalg/parallel.h"

namespace firstdiff::llama {
namespace {

constexpr std::string_view kUseKnownRelease = "Use b9222 or the copy in llama-cpp-python 0.3.38";

// ggml's threads wait for each other after every node, so more than these only slow a small model down.
constexpr int kMostDefaultThreads = 8;

// Those that llama.cpp's own programs offer.
constexpr std::array kCacheTypes{DType::f32,  DType::f16,  DType::bf16, DType::f8_e4m3, DType::q8_0,
                                 DType::q5_1, DType::q5_0, DType::q4_1, DType::q4_0,    DType::iq4_nl};

struct Option {
  const std::string& key;
  const std::string& value;

  [[noreturn]] void refuse(const std::string& wanted) const {
    throw InputError(fmt::format("llama.cpp's option {} is '{}', not {}", key, value, wanted));
  }
  bool flag() const {
    if (value != "on" && value != "off") refuse("on or off");
    return value == "on";
  }
  DType type() const {
    std::vector<std::string_view> names;
    for (const DType dtype : kCacheTypes) {
      if (!to_ggml(dtype)) continue;
      if (value == info(dtype).name || parse_float_type(value) == dtype) return dtype;
      names.push_back(info(dtype).name);
    }
    refuse(fmt::format("one of this llama.cpp's cache types: {}", fmt::join(names, ", ")));
  }
  int number(int least, int most) const {
    int parsed = 0;
    const char* end = value.data() + value.size();
    const auto [last, error] = std::from_chars(value.data(), end, parsed);
    if (error != std::errc() || last != end || parsed < least || parsed > most)
      refuse(fmt::format("a number from {} to {}", least, most));
    return parsed;
  }
};

}  // namespace

Settings read_settings(const EngineConfig& config) {
  Settings settings{.threads = std::min(reference::default_threads(), kMostDefaultThreads)};
  for (const auto& [key, value] : config.options) {
    const Option option{key, value};
    if (key == "flash-attn") {
      settings.flash_attention = option.flag();
    } else if (key == "kv-unified") {
      settings.unified_cache = option.flag();
    } else if (key == "swa-full") {
      settings.full_windows = option.flag();
    } else if (key == "cache-type-k") {
      settings.key_cache = option.type();
    } else if (key == "cache-type-v") {
      settings.value_cache = option.type();
    } else if (key == "gpu-layers") {
      settings.gpu_layers = option.number(0, 9999);
    } else if (key == "threads") {
      settings.threads = option.number(1, 512);
    } else if (key == "ubatch-size") {
      settings.micro_batch = option.number(1, 1 << 16);
    } else if (key == "rollback-snapshots") {
      settings.rollback_snapshots = option.number(0, 64);
    } else if (key == "read-graph") {
      settings.read_graph = option.flag();
    } else if (key == "read-state") {
      settings.read_state = option.flag();
    } else {
      throw InputError(fmt::format(
          "llama.cpp has no option '{}'; it takes flash-attn, kv-unified, swa-full, cache-type-k, "
          "cache-type-v, gpu-layers, threads, ubatch-size, rollback-snapshots, read-graph and read-state",
          key));
    }
  }
  return settings;
}

void refuse_graph(std::string_view what) {
  throw AdapterError(
      fmt::format("cannot read this llama.cpp's graph: {}. {}, or check the logits and states alone with "
                  "--engine-option read-graph=off",
                  what, kUseKnownRelease));
}

void refuse_saved_state(std::string_view what) {
  throw AdapterError(
      fmt::format("cannot read this llama.cpp's saved sequences: {}. {}, or check all but the states with "
                  "--engine-option read-state=off",
                  what, kUseKnownRelease));
}

}  // namespace firstdiff::llama
