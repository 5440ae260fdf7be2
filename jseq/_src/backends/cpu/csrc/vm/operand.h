// An instruction's operands in the rows of a band. Part of kernel.cc.
#pragma once

#include "simd/math.h"
#include "vm/bytecode.h"

namespace jseq::JSEQ_ISA {

// Where a value is in each row of a band.
struct Operand {
  float* const* rows;
  Index offset;
  Index moves;  // a mask for an element's index: all ones, or zero if the value is uniform

  JSEQ_INLINE Operand(const Place& place, Tables tables)
      : rows(tables[place.space]), offset(place.offset), moves(Index{place.uniform} - 1) {}

  struct Row {
    float* first;
    Index moves;

    template <class V>
    JSEQ_INLINE V At(V, Index j) const {
      return Load<V>(first + (j & moves));
    }
  };
  JSEQ_INLINE Row operator[](Index row) const { return {rows[row] + offset, moves}; }
};

}  // namespace jseq::JSEQ_ISA
