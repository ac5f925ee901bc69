// Which rivals are tried, and in which order. The more are tried, the likelier one fits by chance. So each
// wider search is made only where the one before has failed, and asks for a closer fit.
#pragma once

#include "harness/diagnose/diagnose.h"
#include "harness/diagnose/preview.h"

namespace firstdiff {

class Search {
 public:
  Search(const Trial& trial, Effort effort) : trial_(trial), effort_(effort) {}

  std::vector<Explanation> usual();
  // Further rivals that fit clearly better than these usual ones, unless one of those is beyond doubt.
  std::vector<Explanation> better_than(const std::vector<Explanation>& found);
  // The further rivals; or else any rival, in those rows, heads or channels alone that are wrong.
  std::vector<Explanation> further();
  // Two rivals at once; one for another sequence of the batch; one in all the untraced layers before; or
  // one that shows without the layer's inner taps.
  std::vector<Explanation> last_resorts();

 private:
  bool survey_further();
  std::vector<Trial::Screened> screen(
      std::span<const Rival> rivals);  // on the first rows first, if that pays
  std::vector<Explanation> close_fits();
  std::vector<Explanation> confined() const;
  std::vector<Explanation> together() const;
  std::vector<Explanation> in_another_piece() const;
  std::vector<Explanation> in_every_layer() const;
  std::vector<Explanation> with_fewer_taps() const;

  const Trial& trial_;
  Effort effort_;
  std::optional<std::unique_ptr<Preview>> preview_;
  std::vector<Rival> usual_, further_;
  std::vector<Trial::Screened> screened_;  // of both
};

// Leaves as many of the rivals as one round of this effort pays for.
void keep_affordable(std::vector<Rival>& rivals, const Trial& trial, Effort effort);

// "positions 3, 4; head 2; 16 of 64 channels". `position` is that of an activation's first row.
std::string describe_extent(const NodeRows& part, const reference::Flags& wrong, Index position);

}  // namespace firstdiff
