// Learns what this build of llama.cpp does, by running a few tokens in a context of their own.
//
// llama.cpp's graph and its saved form are internal, and change between releases. So the plugin takes its
// conventions, rotations and back ends from the graph that runs, and checks its own reading of the saved
// states against that graph.
#pragma once

#include <optional>

#include "harness/adapters/llama/caches.h"
#include "harness/adapters/llama/placement.h"
#include "harness/adapters/llama/session.h"

namespace firstdiff::llama {

struct Probed {
  std::vector<std::string> conventions;
  CacheForms caches;
  Placements placements;
  std::optional<SavedLayout> layout;  // none with read-state=off
};

// `config` gives the size of the context that will run. Throws AdapterError for a graph or a saved form that
// the plugin would misread.
Probed probe(llama_model& weights, const Model& model, const Schema& table, const EngineConfig& config,
             const Settings& settings);

}  // namespace firstdiff::llama
