// Compiled once for each instruction set, with JSEQ_ISA as its name. That is also its namespace,
// so that the linker cannot mistake one set's inline functions for another's.
#include "builtin/cells.h"
#include "gemm/pack.h"
#include "gemm/gemm.h"

#define JSEQ_QUOTE(name) #name
#define JSEQ_NAME(name) JSEQ_QUOTE(name)

#ifdef JSEQ_SANITIZED  // Optimising each operation at each width would take most of the build.
#pragma clang optimize off
#endif
#include "vm/row_operations.h"

namespace jseq::JSEQ_ISA {

constexpr Routines With(const char* name, bool dots) {
  return {name,    dots,    kHasTallBands,    Multiply,
          Widen,   Narrow,  Transpose<false>, Transpose<kHasDots>,
          AddRows, RunRows, {kLstm, kGru}};
}

extern const Routines kRoutines, kWithDots;
const Routines kRoutines = With(JSEQ_NAME(JSEQ_ISA), false);
const Routines kWithDots = With(JSEQ_NAME(JSEQ_ISA) "bf16", kHasDots);

}  // namespace jseq::JSEQ_ISA
