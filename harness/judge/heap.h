// The judge frees all of a window before the next. Where their sizes differ, as they do with a growing cache,
// the allocator cannot use the same pages again, and keeps them.
#pragma once

#include <cstdint>

namespace firstdiff {

class HeapTrimmer {
 public:
  // Trims only once the process has grown, since fresh pages for every window would be slow.
  void after_window();
  void trim();  // gives freed pages back to the system

 private:
  int windows_ = 0;  // since the last trim
  int64_t usual_bytes_ = 0;
};

}  // namespace firstdiff
