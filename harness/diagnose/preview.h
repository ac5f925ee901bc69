// Most rivals are plainly wrong, and a few rows show that as well as all. A step's first rows depend on no
// later ones, so they can be replayed alone. Only the rival's own edit may reach across rows: it is therefore
// given whole tensors, whose other rows are those of a replay without it.
#pragma once

#include <memory>

#include "harness/diagnose/trial.h"

namespace firstdiff {

class Preview {
 public:
  // With the fewest rows that are wrong beyond doubt. Null if those would save little.
  static std::unique_ptr<Preview> of(const Trial& trial);
  Preview(const Trial& trial, Index rows);
  ~Preview();

  // As Trial::screen. A rival that leaves most of the first rows' error gets that share, and no full replay.
  std::vector<Trial::Screened> screen(std::span<const Rival> rivals) const;
  // The tensor's first rows under a rival. Nothing if its edit is of a kind that needs a full replay.
  std::optional<Matrix> predict(const Rival& rival, double factor) const;

 private:
  class Wholes;

  Rival on_first_rows(const Rival& rival, char& is_unfit) const;

  const Trial& trial_;
  Case short_case_;
  Trial short_trial_;
  std::unique_ptr<Wholes> wholes_;
};

}  // namespace firstdiff
