// What the rest of this folder needs, and Linux and macOS do in different ways. linux.cpp and macos.cpp each
// define these, and the functions of the other headers that have no common form.
#pragma once

#include <array>
#include <filesystem>

#include "core/platform/files.h"

namespace firstdiff::platform::system {

// Neither end passes to a child unless it is told to. On failure the ends are negative, and errno says why.
using Ends = std::array<Descriptor, 2>;
Ends open_pipe();
Ends open_socket_pair();

std::filesystem::path path_of(int descriptor);  // by which this process can open the same file again
char** environment();
void forbid_core_dump();

}  // namespace firstdiff::platform::system
