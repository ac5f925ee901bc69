#include "harness/adapters/llama/reader.h"

#include "harness/adapters/llama/arithmetic.h"
#include "reference/schema.h"

namespace firstdiff::llama {

Reader::Reader(Model model, llama_model& weights, const EngineConfig& config, const Settings& settings)
    : model_(std::move(model)),
      table_(reference::schema_of(model_)),
      probed_(probe(weights, model_, table_, config, settings)),
      taps_(config.taps && settings.read_graph ? std::make_unique<Taps>(model_, table_) : nullptr),
      precision_(declare_arithmetic(model_, table_, settings, probed_.caches, probed_.placements)) {}

void Reader::send_states(llama_context& context, int seq, Sink& sink) const {
  if (!probed_.layout) return;
  States states = read_saved_state(save_sequence(context, seq), model_, table_, *probed_.layout);
  restore_caches(states, probed_.caches);
  for (const auto& [id, state] : states) sink.tensor(seq, id, state.view());
}

}  // namespace firstdiff::llama
