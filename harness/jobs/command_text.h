// How a report tells its reader to get the same verdict again.
#pragma once

#include "harness/jobs/requests.h"
#include "harness/report/postable.h"

namespace firstdiff {

std::string shell_word(const std::string& word);  // quoted if it needs that

struct Reproduction {
  std::string command;         // the host's call, or else one line for a shell, without --out and --json
  PrivateTexts private_texts;  // what the reports that get posted must leave out, and the command they show
};

Reproduction reproduction(const RunRequest& request, const Host& host);
Reproduction reproduction(const CheckRequest& request, const Host& host);
Reproduction reproduction(const MergeRequest& request, const Host& host);
Reproduction reproduction(const DiffRequest& request, const Host& host);

}  // namespace firstdiff
