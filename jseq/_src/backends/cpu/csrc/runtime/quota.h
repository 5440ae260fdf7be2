// The CPU quota that Linux's control groups give a container.
#pragma once

#include <string>

namespace jseq {

// How many cores' worth of time this process may use, rounded up, or 0 if there is no limit. `root`
// stands before every path that is read.
int QuotaCores(const std::string& root = "");

}  // namespace jseq
