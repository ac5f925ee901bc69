// The key `merge` of a part's report.json. It holds the whole result once more, since the report's other keys
// round their figures and leave out what only the page shows. Only the release that wrote it reads it.
#pragma once

#include "harness/report/postable.h"
#include "harness/trace/trace.h"

namespace firstdiff {

struct SavedPart {
  Report report;  // of one scenario, which has a part
  PrivateTexts private_texts;
  std::string trace;   // its digest
  std::string layout;  // under which it was read
  std::string origin;  // for errors; it is not saved
};

// The same for every copy of a trace. It covers the header, every shape, and the values: all of a small
// trace's, and otherwise a sample from the ends of its steps, so that it costs a part next to nothing.
std::string trace_digest(const Trace& trace, const Schema& schema);

std::string to_merge_state(SavedPart part);  // for Report::merge_state

// From a result's folder or its report.json, and from the text of such a file. Both throw InputError.
SavedPart read_saved_part(const std::filesystem::path& path);
SavedPart parse_saved_part(const std::string& text, const std::string& origin);

// Whether a result in this folder would replace one of those that the paths name.
bool is_among_parts(const std::filesystem::path& folder, const std::vector<std::filesystem::path>& paths);

}  // namespace firstdiff
