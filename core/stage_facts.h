// What holds for a stage in every model, for code that has a trace but no StageTable.
#pragma once

#include "core/stage.h"

namespace firstdiff {

StageKind kind_of(Stage stage);

// One order that agrees with the dataflow of every kind of layer: embed, a layer's stages, final_norm,
// logits.
int dataflow_rank(Stage stage);

}  // namespace firstdiff
