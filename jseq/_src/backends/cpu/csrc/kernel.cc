// Compiled once for each instruction set, with JSEQ_ISA as its name. That is also its namespace,
// so that the linker cannot mistake one set's inline functions for another's.
#include "builtin/cells.h"
#include "gemm/gemm.h"
#include "gemm/pack.h"
#include "gemm/quantize.h"

#define JSEQ_QUOTE(name) #name
#define JSEQ_NAME(name) JSEQ_QUOTE(name)

#ifdef JSEQ_SANITIZED  // Optimising each operation at each width would take most of the build.
#pragma clang optimize off
#endif
#include "vm/row_operations.h"

namespace jseq::JSEQ_ISA {

template <bool kInt8Dots>
constexpr Routines With(const char* name, bool bfloat16_dots) {
  return {name,     bfloat16_dots,    kHasTallBands,       kInt8Dots,
          Multiply, PackWhole,        Quantize<kInt8Dots>, Widen,
          Narrow,   Transpose<false>, Transpose<kHasDots>, AddRows,
          RunRows,  {kLstm, kGru}};
}

#if defined(__aarch64__)
constexpr char kInt8Name[] = "dotprod";
#else
constexpr char kInt8Name[] = JSEQ_NAME(JSEQ_ISA) "vnni";
#endif

// Each adds an extension to the one before.
extern const Routines kRoutines, kWithInt8Dots, kWithDots;
const Routines kRoutines = With<false>(JSEQ_NAME(JSEQ_ISA), false);
const Routines kWithInt8Dots = With<kHasInt8Dots>(kInt8Name, false);
const Routines kWithDots = With<kHasInt8Dots>(JSEQ_NAME(JSEQ_ISA) "bf16", kHasDots);

}  // namespace jseq::JSEQ_ISA
