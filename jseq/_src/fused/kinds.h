// What each kind of cell is, for every kernel: the rows of `KINDS` in cells.py that have a tape.
// NVRTC compiles this too, so it includes nothing.
#ifndef JSEQ_KINDS_H_
#define JSEQ_KINDS_H_

namespace jseq {

enum class Cell { kLstm, kGru };

struct Kind {
  Cell cell;
  char name[5];
  int gates;
  bool has_c;
  // Whether the input's product and the recurrent one are used only through their sum. If not, the
  // cell has a candidate bias, which is added to the last gate of the recurrent product.
  bool adds_products;
  // The tape holds this many vectors of H for each step and row. The last is h before the step.
  int tape_planes;
};

constexpr Kind KindOf(Cell cell) {
  constexpr Kind kKinds[] = {
      {Cell::kLstm, "lstm", 4, true, true, 6},  // tape: i, f, g, o, c, h
      {Cell::kGru, "gru", 3, false, false, 5},  // tape: n, r, z, h U_n + b', h
  };
  return kKinds[static_cast<int>(cell)];
}

constexpr Cell kCells[] = {Cell::kLstm, Cell::kGru};

}  // namespace jseq

#endif
