// What each kind of cell is, for every kernel: the rows of `KINDS` in cells.py that have a tape.
// NVRTC compiles this too, so it includes nothing.
#ifndef JSEQ_KINDS_H_
#define JSEQ_KINDS_H_

namespace jseq {

enum class Cell { kLstm, kGru };

// For each step and row, the tape has this many vectors of H in one array, and in another the state
// before the step: h, and then c.
constexpr int kGatePlanes = 4;

struct Kind {
  Cell cell;
  char name[5];
  int gates;
  bool has_c;
  // Whether the input's product and the recurrent one are used only through their sum. If not, the
  // cell has a candidate bias, which is added to the last gate of the recurrent product.
  bool adds_products;

  constexpr int state_planes() const { return 1 + has_c; }
};

constexpr Kind KindOf(Cell cell) {
  constexpr Kind kKinds[] = {
      {Cell::kLstm, "lstm", 4, true, true},  // gates: i, f, g, o
      {Cell::kGru, "gru", 3, false, false},  // gates: n, r, z, h U_n + b'
  };
  return kKinds[static_cast<int>(cell)];
}

constexpr Cell kCells[] = {Cell::kLstm, Cell::kGru};

}  // namespace jseq

#endif
