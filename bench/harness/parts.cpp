// `check --last 64` at the end of a run of 32,768 tokens, beside `check` of a whole run of 80.
//
// No engine here runs so many tokens of a released shape in minutes. So the states before the last 64 tokens
// are made up, and those tokens are then computed from them, rounded as a bf16 engine rounds.
#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <random>

#include "bench/harness/workload.h"
#include "harness/jobs/model_source.h"
#include "harness/trace/hdf5_trace.h"
#include "reference/linalg/parallel.h"

namespace firstdiff::bench {
namespace {

using reference::Index;
using reference::Matrix;
using reference::Segment;

constexpr int kContext = 32768, kLastTokens = 64;

DType bf16_engine_type(Stage stage) { return stage == Stage::recurrent_state ? DType::f32 : DType::bf16; }

// Step 0 is the made-up one. The others go through each layer together.
class RunEnding : reference::Taps, reference::Rounding {
 public:
  RunEnding(const Reference& model, const std::filesystem::path& file, int decode_steps)
      : model_(model), sink_(create_hdf5_trace(file, model.schema)) {
    std::vector<int> lengths{kContext - kLastTokens, kLastTokens - decode_steps};
    lengths.insert(lengths.end(), decode_steps, 1);
    for (int step = 0, position = 0; step < std::ssize(lengths); position += lengths[step++]) {
      Tokens tokens(lengths[step]);
      for (int32_t& token : tokens) token = static_cast<int32_t>(random_() % model.vocab);
      events_.push_back({step, Op::eval(0, tokens)});
      if (step == 0) continue;
      segments_.push_back({.id = step,
                           .first = std::ssize(tokens_),
                           .rows = lengths[step],
                           .position = position,
                           .appends = true,
                           .goes_on = step > 1});
      tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    }
  }

  void write() && {
    reference::with_threads([&] {
      reference::Pass pass(segments_, *this, *this);
      Matrix h = model_.embed(pass, tokens_);
      for (layer_ = 0; layer_ < model_.schema.layers(); ++layer_) {
        make_up_states();
        h = model_.layer(pass, layer_, h);
      }
      layer_ = kNoLayer;
      Matrix last_rows(std::ssize(segments_), h.cols());
      for (Index i = 0; Segment & segment : segments_) {
        last_rows.row(i) = h.row(segment.first + segment.rows - 1);
        segment.first = i++;
        segment.rows = 1;
      }
      model_.head(pass, model_.final_norm(pass, last_rows));
    });
    const int steps = static_cast<int>(events_.size());
    sink_->finish({.engine = "made up",
                   .kernels = "cpu",
                   .precision = Precision::of(DType::bf16),
                   .fingerprint = model_.fingerprint,
                   .scenario = "ending",
                   .steps = steps,
                   .events = events_,
                   .schema = model_.schema,
                   .kept_steps = Ranges(1, steps)});
  }

 private:
  // Keys, values and a convolution's inputs are of about unit size, and a recurrent state a tenth of that.
  void make_up_states() {
    states_.clear();
    caches_.clear();
    for (const StageInfo& stage : model_.schema.layer(layer_)) {
      if (!stage.is_state()) continue;
      const bool is_cache = stage.kind == StageKind::cache;
      const Index rows = is_cache ? kContext - kLastTokens : stage.rows;
      const double largest = std::sqrt(3.0) * (stage.kind == StageKind::accumulated ? 0.1 : 1);
      std::uniform_real_distribution<double> draw(-largest, largest);
      Matrix& state = states_[stage.id.stage] = Matrix(is_cache ? kContext : rows, stage.width());
      for (double& value : reference::elements(state)) value = draw(random_);
      stored(stage.id.stage, reference::elements(state));
      Tensor tensor = as_sent(stage.id.stage, state.topRows(rows));
      sink_->add({0, 0, stage.id}, tensor.view());
      if (is_cache) caches_[stage.id.stage] = std::move(tensor);
    }
  }

  Tensor as_sent(Stage stage, const reference::Block& rows) const {
    Shape shape = model_.schema.at({layer_, stage}).row;
    shape.insert(shape.begin(), rows.rows());
    return Tensor::from_values(bf16_engine_type(stage), shape,
                               {rows.data(), static_cast<size_t>(rows.size())});
  }

  void send(int step, Stage stage, const Tensor& tensor) {
    sink_->add({step, 0, {layer_, stage}}, tensor.view());
  }

  bool tap(Stage stage, Matrix& value) override {
    for (const Segment& each : segments_)
      send(each.id, stage, as_sent(stage, value.middleRows(each.first, each.rows)));
    return false;
  }
  Matrix load(Stage state, const Segment&) override { return states_.at(state); }
  bool store(Stage state, const Segment& segment, Matrix& value) override {
    send(segment.id, state, as_sent(state, states_[state] = value));
    return false;
  }
  reference::Block append(Stage state, const Segment& segment, Matrix rows) override {
    Tensor& cache = caches_.at(state);
    const Tensor added = as_sent(state, rows);
    cache.bytes.insert(cache.bytes.end(), added.bytes.begin(), added.bytes.end());
    cache.shape[0] += segment.rows;
    send(segment.id, state, cache);
    states_.at(state).middleRows(segment.position, segment.rows) = rows;
    return states_.at(state).topRows(cache.shape[0]);
  }
  Matrix earlier(TensorId) override {
    throw std::logic_error("no layer of this shape reads an earlier one's stages");
  }

  void stored(reference::Site site, Values x) override { round_to(bf16_engine_type(site.stage), x); }
  void accumulated(reference::Site, Values x) override { round_to(DType::f32, x); }
  void carried(Stage, Values x) override { round_to(DType::f32, x); }

  const Reference& model_;
  std::unique_ptr<TraceSink> sink_;
  std::mt19937_64 random_;
  std::vector<Event> events_;
  std::vector<Segment> segments_;
  Tokens tokens_;
  int layer_ = kNoLayer;
  std::map<Stage, Matrix> states_;
  std::map<Stage, Tensor> caches_;  // as the trace has them
};

// With no `layers`, all of them.
void last_64(benchmark::State& state, int decode_steps, size_t layers = 0) {
  constexpr double kTarget = 5;
  for ([[maybe_unused]] auto iteration : state) {
    try {
      const RecordedRun recorded({.layers = layers});
      const std::string &model = recorded.model, &short_run = recorded.trace;
      const std::string long_run = recorded.scratch.path() / "long.h5";
      RunEnding(*open_reference(model), long_run, decode_steps).write();

      const Cost whole = run_measured({FIRSTDIFF_PROGRAM, "check", "--model", model, short_run});
      const Cost part = run_measured(
          {FIRSTDIFF_PROGRAM, "check", "--model", model, long_run, "--last", std::to_string(kLastTokens)});
      state.SetIterationTime(part.seconds);
      state.counters["check_GB"] = part.peak_gb;
      state.counters["check_cpu_s"] = part.cpu_seconds;
      state.counters["trace_GB"] = static_cast<double>(std::filesystem::file_size(long_run)) / 1e9;
      state.counters["short_run_s"] = whole.seconds;
      state.counters["cpu_ratio"] = part.cpu_seconds / whole.cpu_seconds;
      const double ratio = state.counters["time_ratio"] = part.seconds / whole.seconds;
      state.SetLabel(
          fmt::format("{} {} times the short run", ratio <= kTarget ? "within" : "BEYOND", kTarget));
    } catch (const std::exception& error) {
      state.SkipWithError(error.what());
    }
  }
}

void timed_by_hand(benchmark::internal::Benchmark* b) {
  b->Iterations(1)->UseManualTime()->Unit(benchmark::kSecond);
}

BENCHMARK_CAPTURE(last_64, prefill_and_16_decoded, 16)->Apply(timed_by_hand);
BENCHMARK_CAPTURE(last_64, one_step, 0)->Apply(timed_by_hand);
BENCHMARK_CAPTURE(last_64, four_layers, 16, 4)->Apply(timed_by_hand);

}  // namespace
}  // namespace firstdiff::bench
