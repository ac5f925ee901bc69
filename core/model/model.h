// A model as both built-in engines see it: an embedding, layers that are lists of sublayers, and a head.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <utility>

#include "core/model/operations.h"
#include "core/stage.h"

namespace firstdiff {

struct Branch {
  Operation operation;
  double scale = 1;
  std::optional<Norm> before, after;  // its own, in a sublayer of several; `before` where that has none
};

// One addition to the residual stream h:   h += after(Σ scale · operation(before(h)))
struct Sublayer {
  // It gives the tensors their names, such as mixer_norm and mlp_out. A layer has at most one of each.
  enum Kind { mixer, mlp, ple };  // ple: per-layer embeddings

  Kind kind = mixer;
  std::optional<Norm> before;
  std::vector<Branch> branches;  // at least one
  std::optional<Norm> after;
  bool shares_input = false;  // it has no norm before it, and takes what the previous sublayer took
};

struct Layer {
  std::vector<Sublayer> sublayers;
  double scale = 1;  // multiplies the residual stream after the last of them

  // The first operation of this type; null if there is none.
  template <class Op>
  const Op* find() const {
    for (const Sublayer& sublayer : sublayers) {
      for (const Branch& branch : sublayer.branches) {
        if (const Op* found = std::get_if<Op>(&branch.operation)) return found;
      }
    }
    return nullptr;
  }
  template <class Op>
  Op* find() {
    return const_cast<Op*>(std::as_const(*this).find<Op>());
  }

  // The same, for a layer that is known to have one.
  template <class Op>
  const Op& get() const {
    if (const Op* found = find<Op>()) return *found;
    throw std::logic_error("the layer has no such operation");
  }
  template <class Op>
  Op& get() {
    return const_cast<Op&>(std::as_const(*this).get<Op>());
  }
};

// Gemma 4 gives each layer P channels of its own for every token:
//   (norm(W h / √D) + √P · row) / √2, where h is the first layer's input
struct LayerEmbeddings {
  TensorView table;   // [vocab, layers · P]
  Linear projection;  // [layers · P, D]
  Norm norm;          // [P]
};

// Copies are cheap, and share the mapped files.
struct Model {
  std::filesystem::path path;
  std::string family;       // Hugging Face's model_type, such as qwen3_5
  std::string fingerprint;  // from the settings and every weight: see core/fingerprint.h
  int hidden = 0;
  int vocab = 0;
  int max_context = 0;   // as the checkpoint states it, or 0; no formula depends on it
  TensorView embedding;  // [vocab, D]; the first layer gets embedding_norm(embedding_scale · row)
  double embedding_scale = 1;
  std::optional<Norm> embedding_norm;
  std::optional<LayerEmbeddings> layer_embeddings;
  std::vector<Layer> layers;
  Norm final_norm;
  Linear head;               // [vocab, D]; the bytes of `embedding` when tied
  double logit_scale = 1;    // multiplies the head's result
  double logit_softcap = 0;  // a logit s then becomes softcap · tanh(s / softcap); 0 for none
  CacheScales cache_scales;
  std::shared_ptr<const void> storage;  // keeps every view valid
};

// Maps a Hugging Face folder or a GGUF file. Throws InputError, which is an UnsupportedModel if the files are
// sound but have a family or a setting that is not implemented.
Model load_model(const std::filesystem::path& path);

// The same, but the fingerprint stays empty, which saves reading the whole checkpoint. For engines.
Model load_model_without_fingerprint(const std::filesystem::path& path);

// All that can be said of a checkpoint of any family. Throws InputError.
struct Outline {
  std::string family;  // model_type, or general.architecture
  int vocab = 0;
  int max_context = 0, original_context = 0;  // 0 where it is not stated
};
Outline read_outline(const std::filesystem::path& path);
bool is_builtin_family(const std::string& model_type);

}  // namespace firstdiff
