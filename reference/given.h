#pragma once

#include "reference/pass.h"

namespace firstdiff::reference {

// The engine's value of a stage that Taps::needs has declined, as if it had been computed and tapped.
inline Matrix given(Pass& pass, Stage stage) {
  Matrix value;
  pass.taps().tap(stage, value);
  pass.rounding().stored(stage, {elements(value), value.rows()});
  return value;
}

}  // namespace firstdiff::reference
