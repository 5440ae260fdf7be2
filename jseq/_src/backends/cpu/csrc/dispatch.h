// The choices that are made once for a process: the instruction set, and the number of threads.
#pragma once

#include <string>
#include <vector>

#include "routines.h"

namespace jseq {

// The instruction sets that this CPU can run, widest first.
std::vector<const Routines*> SupportedRoutines();

struct Settings {
  const Routines* routines;  // the widest, unless JSEQ_ISA names another
  int threads;               // JSEQ_NUM_THREADS, or 0 to leave it to the caller
  std::string error;         // what is wrong with those variables, if anything
};

const Settings& GetSettings();

}  // namespace jseq
