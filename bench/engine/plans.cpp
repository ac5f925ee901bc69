// What the released shapes ask of a GPU, from the engine's own plans in a dry run of the emulator. It fails
// if a decode step has too many launches, or a launch falls to a general kernel.
//
//   engine_plans               a table of bytes, launches and modelled times
//   engine_plans --launches    each distinct launch: threads, shared bytes, 1 if it may overlap, and kernel
#include <fmt/format.h>

#include <fstream>
#include <set>

#include "bench/engine/subject.h"
#include "bench/engine/work.h"
#include "core/fingerprint.h"
#include "core/formats/safetensors_writer.h"
#include "core/temp_dir.h"
#include "fixtures/models/plan.h"
#include "optimized/sim/launch_log.h"

namespace firstdiff::bench {
namespace {

constexpr int kPrompt = 2048;
// An H100 SXM's data sheet, and an assumed cost of one launch in a graph.
constexpr double kBytesPerSecond = 3.35e12, kFlopsPerSecond = 989e12, kLaunchSeconds = 1.3e-6;

// Its file is one hole, so it takes no room, and every weight is zero.
Model hollow_model(const models::Recipe& recipe, const std::filesystem::path& folder) {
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

struct Survey {
  std::string table;
  std::set<std::string> launches;

  void add(const std::string& name, const models::Recipe& recipe, bool quantised = false) {
    const TempDir folder;
    Model model = hollow_model(recipe, folder.path());
    if (quantised) retype_as_q4_0(model);
    sim::LaunchLog log(sim::LaunchLog::kDryRun);
    Subject subject(name, model, kPrompt);
    subject.reset();
    subject.device().synchronise();
    log.take();
    subject.prefill();
    const int prefill_launches = note(name, log.take());
    subject.decode();
    const int decode_launches = note(name, log.take());

    const int most = (recipe.family == models::Family::rwkv6qwen2 ? 8 : 6) * std::ssize(model.layers) + 3;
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
  }

  int note(const std::string& name, const std::vector<sim::Launch>& pass) {
    for (const sim::Launch& launch : pass) {
      for (const char* general : {"<1>(", "::attend<", "::delta_scan(", "::rwkv6_scan("}) {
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
  if (list) {
    fmt::print("{}\n", fmt::join(survey.launches, "\n"));
  } else {
    fmt::print(
        "| Shape | Weights a token | State a token | Launches a token | Modelled decode | With launches | "
        "Prefill "
        "| Its launches | Modelled prefill |\n|---|---|---|---|---|---|---|---|---|\n{}",
        survey.table);
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "engine_plans: {}\n", error.what());
  return 1;
}
