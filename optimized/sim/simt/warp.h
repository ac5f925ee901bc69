// Which lanes of a warp can run, and what the others wait for. Each mask has one bit for each lane.
#pragma once

#include "optimized/sim/device/threads.h"

namespace firstdiff::sim {

inline constexpr unsigned kLanes = warpSize;

// Lanes that wait for each other. A warp that has split can have several.
struct Meeting {
  unsigned mask;
  unsigned arrived;
  Combine combine;
};

struct Warp {
  unsigned live;
  unsigned ready;
  unsigned at_barrier;
  unsigned meeting_count;
  Meeting meetings[kLanes];
  void* operands[kLanes];

  void start(unsigned lanes) {
    live = ready = lanes;
    at_barrier = meeting_count = 0;
  }

  Meeting& join(unsigned lane, unsigned mask, void* operand, Combine combine) {
    operands[lane] = operand;
    Meeting* meeting = meetings;
    const Meeting* end = meetings + meeting_count;
    while (meeting != end && (meeting->mask != mask || meeting->combine != combine)) ++meeting;
    if (meeting == end) meetings[meeting_count++] = {mask, 0, combine};
    meeting->arrived |= 1U << lane;
    return *meeting;
  }

  // As on a GPU, lanes that have ended are not waited for.
  bool is_complete(const Meeting& meeting) const { return (meeting.mask & live & ~meeting.arrived) == 0; }

  void dismiss(Meeting& meeting) {
    ready |= meeting.arrived;
    meeting = meetings[--meeting_count];
  }
};

}  // namespace firstdiff::sim
