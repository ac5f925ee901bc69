// Each command returns its exit status, and throws InputError for status 2.
#pragma once

#include "harness/cli/arguments.h"

namespace firstdiff::cli {

int run_command(const Arguments& a);
int record_command(const Arguments& a);
int check_command(const Arguments& a);
int merge_command(const Arguments& a);
int diff_command(const Arguments& a);
int import_command(const Arguments& a);
int weights_command(const Arguments& a);
int shrink_command(const Arguments& a);
int generate_command(const Arguments& a);
int selftest_command(const Arguments& a);
int make_model_command(const Arguments& a);
int list_command(const Arguments& a);

}  // namespace firstdiff::cli
