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
  int threads;               // JSEQ_NUM_THREADS, or 0 if that is not set
  int quota;                 // the container's CPU quota in cores, or 0 if it has none
  std::string error;         // what is wrong with those variables, if anything

  // The most threads that a call may use, when the caller's pool has this many.
  int ThreadsFor(Index pool_size) const;
};

const Settings& GetSettings();

}  // namespace jseq
