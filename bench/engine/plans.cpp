// What the released shapes ask of a GPU, from the engine's own plans in a dry run of the emulator. It fails
// if a decode step or an expert layer has too many launches, if a few rows move many more weights than one,
// if a launch falls to a general kernel, or if decode's attention leaves shares idle while others are long.
//
//   engine_plans               tables of bytes, launches and modelled times
//   engine_plans --launches    each distinct launch: threads, shared bytes, 1 if it may overlap, and kernel
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "bench/engine/subject.h"
#include "bench/engine/work.h"
#include "core/fingerprint.h"
#include "core/formats/safetensors_writer.h"
#include "core/temp_dir.h"
#include "fixtures/models/gguf.h"
#include "optimized/sim/launch_log.h"
#include "optimized/tuned/tuned.h"

namespace firstdiff::bench {
namespace {

constexpr int kPrompt = 2048, kBatch = 8, kMostExpertLaunches = 8;
constexpr double kMostOfFewRows = 1.3;  // times the weight bytes of one token
// An H100 SXM's data sheet, and an assumed cost of one launch in a graph.
constexpr double kBytesPerSecond = 3.35e12, kFlopsPerSecond = 989e12, kLaunchSeconds = 1.3e-6;

// Its file is one hole, so it takes no room, and every weight is zero.
Model hollow_model(const models::Recipe& recipe, const std::filesystem::path& folder) {
  if (recipe.gguf) {
    const std::vector<models::TensorPlan> plans = models::plan_tensors(recipe, 0);
    const auto start = models::gguf_start(models::gguf_keys(recipe), models::gguf_tensors(recipe, plans));
    const std::filesystem::path file = folder / "model.gguf";
    std::ofstream(file, std::ios::binary) << start.header;
    std::filesystem::resize_file(file, start.header.size() + start.data_bytes);
    return load_model_without_fingerprint(file);
  }
  std::vector<SafetensorsWriter::Entry> entries;
  int64_t bytes = 0;
  for (const models::TensorPlan& plan : models::plan_tensors(recipe, 0)) {
    entries.push_back({plan.name, plan.dtype, plan.shape});
    bytes += byte_size(plan.dtype, element_count(plan.shape));
  }
  const std::filesystem::path file = folder / "model.safetensors";
  { const SafetensorsWriter header_only(file, entries); }
  std::filesystem::resize_file(file, std::filesystem::file_size(file) + bytes);
  std::ofstream(folder / "config.json") << models::config_json(recipe);
  return load_model_without_fingerprint(folder);
}

// The engine reads quantised rows to repack them, so all of a Qwen3.5's matrices share the first one's pages.
// It tells them apart by their addresses.
void retype_as_q4_0(Model& model) {
  const std::byte* zeros = model.embedding.bytes.data();
  const auto retype = [&](std::initializer_list<TensorView*> matrices) {
    for (TensorView* w : matrices) {
      *w = {DType::q4_0,
            w->shape,
            {zeros++, static_cast<size_t>(byte_size(DType::q4_0, element_count(w->shape)))}};
    }
  };
  retype({&model.embedding});
  model.head.weight = model.embedding;
  for (Layer& layer : model.layers) {
    Mlp& mlp = layer.get<Mlp>();
    retype({&mlp.gate->weight, &mlp.up.weight, &mlp.down.weight});
    if (auto* m = layer.find<Attention>()) {
      retype({&m->q.weight, &m->k.weight, &m->v.weight, &m->out.weight});
    } else if (auto* d = layer.find<GatedDeltaNet>()) {
      retype({&d->qkv.weight, &d->z.weight, &d->b.weight, &d->a.weight, &d->out.weight});
    }
  }
}

// Its Mamba-2 and attention in Granite's layout, which leaves out RoPE.
models::Recipe bamba_9b() {
  models::Recipe recipe{.family = models::Family::granite,
                        .dtype = DType::bf16,
                        .layers = std::string(32, 'M'),
                        .hidden = 4096,
                        .feed_forward = 14336,
                        .vocab = 128256,
                        .heads = 32,
                        .kv_heads = 8,
                        .head_size = 128,
                        .key_heads = 1,
                        .value_heads = 128,
                        .scan_size = 128};
  for (const int layer : {9, 18, 27}) recipe.layers[layer] = 'A';
  return recipe;
}

// A recipe has one rank for the decay and the gate, and one for the rest.
models::Recipe rwkv7_3b() {
  return {.family = models::Family::rwkv7,
          .gguf = DType::bf16,
          .layers = std::string(32, '7'),
          .hidden = 2560,
          .feed_forward = 10240,
          .vocab = 65536,
          .head_size = 64,
          .shift_rank = 96,
          .decay_rank = 96};
}

int most_decode_launches(const models::Recipe& recipe) {
  using enum models::Family;
  const int in_layer = recipe.family == qwen3_5_moe || recipe.family == rwkv7 ? 9
                       : recipe.family == rwkv6qwen2                          ? 8
                                                                              : 5;
  return in_layer * static_cast<int>(recipe.layers.size()) + (recipe.family == rwkv7 ? 3 : 2);
}

bool is_kernel(const sim::Launch& launch, std::string_view name) {
  return launch.kernel.find(fmt::format("::{}", name)) != std::string::npos;
}

// Each recurrent layer prepares its chunks, and carries its state through them.
void require_chunks(const std::string& name, const models::Recipe& recipe,
                    const std::vector<sim::Launch>& prefill) {
  const auto layers = std::ranges::count_if(recipe.layers, [](char letter) { return letter != 'A'; });
  for (const char* kernel : {"prepare_", "carry_state<"}) {
    const auto count =
        std::ranges::count_if(prefill, [&](const auto& each) { return is_kernel(each, kernel); });
    if (count != layers)
      throw std::runtime_error(fmt::format("{}: {} of {} scans go in chunks", name, count, layers));
  }
}

// The mixers start early, and no block of attention has more than one tile of the positions.
void require_quick_mixers(const Subject& subject, const models::Recipe& recipe,
                          const std::vector<sim::Launch>& decode) {
  for (const sim::Launch& launch : decode) {
    if (launch.kernel.find("_step") == std::string::npos) continue;
    if (!launch.overlapped && subject.device().switches().overlap) {
      throw std::runtime_error(fmt::format("{}: {} is not launched overlapped", subject.name, launch.kernel));
    }
    if (!is_kernel(launch, "attend_step<")) continue;
    const int blocks = static_cast<int>(launch.blocks) / recipe.kv_heads;
    if (const gpu::Shares shares(kPrompt + 1, blocks); shares.start(1) > gpu::kTileRows) {
      throw std::runtime_error(fmt::format("{}: {} of {} shares of attention work, on up to {} positions",
                                           subject.name, shares.count, blocks, shares.start(1)));
    }
  }
}

struct Survey {
  std::string table, few_rows, experts;
  std::set<std::string> launches;

  void add(const std::string& name, const models::Recipe& recipe, bool quantised = false) {
    const TempDir folder;
    Model model = hollow_model(recipe, folder.path());
    if (quantised) retype_as_q4_0(model);
    sim::LaunchLog log(sim::LaunchLog::kDryRun);
    Subject subject(name, model, kPrompt, kBatch);
    subject.reset();
    subject.device().synchronise();
    log.take();
    subject.prefill();
    const std::vector<sim::Launch> in_prefill = log.take();
    const int prefill_launches = note(name, in_prefill);
    require_chunks(name, recipe, in_prefill);
    subject.decode();
    const std::vector<sim::Launch> in_decode = log.take();
    const int decode_launches = note(name, in_decode);
    require_quick_mixers(subject, recipe, in_decode);

    const bool has_experts = recipe.family == models::Family::qwen3_5_moe;
    const int most = most_decode_launches(recipe);
    if (decode_launches > most) {
      throw std::runtime_error(fmt::format("{}: {} launches a token, not {}", name, decode_launches, most));
    }
    const Work decode = work_of(subject.decode_plan, kPrompt);
    const double streaming = (decode.weights + decode.state) / kBytesPerSecond;
    double prefill = 0;
    for (const gpu::Operation& operation : subject.prefill_plan.operations) {
      const Work work = work_of(operation, 0);
      prefill += std::max(work.bytes() / kBytesPerSecond, work.flops / kFlopsPerSecond);
    }
    table += fmt::format(
        "| {} | {:.0f} MB | {:.0f} MB | {} | {:.2f} ms | {:.2f} ms | {:.1f} TFLOP | {} | {:.1f} ms |\n", name,
        decode.weights / 1e6, decode.state / 1e6, decode_launches, streaming * 1e3,
        (streaming + decode_launches * kLaunchSeconds) * 1e3, work_of(subject.prefill_plan, 0).flops / 1e12,
        prefill_launches, prefill * 1e3);
    if (has_experts) add_expert_layer(subject, log);
    add_few_rows(subject, log, /*bounded=*/!has_experts);  // each token has its own experts
  }

  // From the router's product to the layer's end. A graph's capture refuses any wait of the host.
  void add_expert_layer(const Subject& subject, sim::LaunchLog& log) {
    const auto& all = subject.prefill_plan.operations;
    const auto first = std::ranges::find(all, "router", &gpu::Operation::name);
    const auto end =
        std::find_if(first, all.end(), [&](const auto& each) { return each.layer != first->layer; });
    const gpu::Plan layer{gpu::PlanKind::prefill, {first, end}};
    const gpu::Graph graph(subject.device(), [&] { layer.launch(subject.device()); });
    graph.replay();
    subject.device().synchronise();
    const std::string line = fmt::format("{}: an expert layer's prefill makes", subject.name);
    const int count = note(subject.name, log.take());
    if (count == 0 || count > kMostExpertLaunches)
      throw std::runtime_error(fmt::format("{} {} launches", line, count));
    experts += fmt::format("{} {} launches, and the host does not wait.\n", line, count);
  }

  void add_few_rows(Subject& subject, sim::LaunchLog& log, bool bounded) {
    const double of_one = work_of(subject.decode_plan, kPrompt).weights;
    few_rows += "| " + subject.name;
    for (const auto& [tokens, sequences] : {std::pair(1, kBatch), {2, 1}, {kBatch, 1}}) {
      subject.eval(tokens, sequences);
      const std::vector<sim::Launch> ran = log.take();
      note(subject.name, ran);
      // A decode plan may run several times, and each time it gathers its embeddings.
      const auto is_gather = [](const auto& each) {
        return each.kernel.find("::gather<") != std::string::npos;
      };
      const double runs = tokens == 1 ? static_cast<double>(std::ranges::count_if(ran, is_gather)) : 1;
      const Work work =
          work_of(tokens == 1 && runs == sequences ? subject.decode_plan : subject.newest_plan, kPrompt);
      const double bytes = runs * (work.weights + work.converted);
      if (bounded && bytes > kMostOfFewRows * of_one) {
        throw std::runtime_error(
            fmt::format("{}: {} tokens of each of {} sequences move {:.2f} times the weights of one",
                        subject.name, tokens, sequences, bytes / of_one));
      }
      few_rows += fmt::format(" | {:.0f} MB, {:.2f} times", bytes / 1e6, bytes / of_one);
      if (tokens == 1) few_rows += fmt::format(" | {}", ran.size());
    }
    few_rows += " |\n";
  }

  int note(const std::string& name, const std::vector<sim::Launch>& pass) {
    for (const sim::Launch& launch : pass) {
      for (const char* general :
           {"<1>(", "::attend<", "::delta_scan(", "::mamba2_scan(", "::rwkv6_scan(", "::rwkv7_scan("}) {
        if (launch.kernel.find(general) == std::string::npos) continue;
        throw std::runtime_error(fmt::format("{} takes the general kernel {}", name, launch.kernel));
      }
      if (launch.blocks > 0) {
        launches.insert(fmt::format("{}\t{}\t{:d}\t{}", launch.threads, launch.shared_bytes,
                                    launch.overlapped, launch.kernel));
      }
    }
    return static_cast<int>(pass.size());
  }
};

}  // namespace
}  // namespace firstdiff::bench

int main(int argc, char** argv) try {
  using namespace firstdiff;
  const bool list = argc == 2 && std::string_view(argv[1]) == "--launches";
  if (argc > 1 && !list) throw std::invalid_argument("the only option is --launches");
  bench::Survey survey;
  for (const char* name : {"Qwen3.5-0.8B", "Qwen3.5-4B"}) survey.add(name, models::recipe_of(name));
  survey.add("Qwen3.5-4B in Q4_0", models::recipe_of("Qwen3.5-4B"), true);
  survey.add("Qwen3-4B", models::recipe_of("Qwen3-4B"));
  survey.add("QRWKV6-32B", bench::qrwkv6_32b());
  survey.add("Qwen3.5-35B-A3B", bench::qwen3_5_35b());
  survey.add("Bamba-9B", bench::bamba_9b());
  survey.add("RWKV-7 3B", bench::rwkv7_3b());
  if (list) {
    fmt::print("{}\n", fmt::join(survey.launches, "\n"));
  } else {
    fmt::print(
        "| Shape | Weights a token | State a token | Launches a token | Modelled decode | With launches | "
        "Prefill "
        "| Its launches | Modelled prefill |\n|---|---|---|---|---|---|---|---|---|\n{}",
        survey.table);
    fmt::print(
        "\n| Shape | Weights of a batch of 8 | Its launches | Of a piece of 2 tokens | Of a piece of 8 |\n"
        "|---|---|---|---|---|\n{}\n{}",
        survey.few_rows, survey.experts);
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "engine_plans: {}\n", error.what());
  return 1;
}
