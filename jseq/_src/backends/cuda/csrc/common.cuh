// What both passes share: their sizes, the type of their arrays, and each thread's piece of work.
//
// kernel.py joins the files of a pass, and defines before them:
//   CELL, HIDDEN, DIRECTIONS
//   UNITS      hidden units of a block: 16, 32, 64 or 128
//   ROWS       batch rows of a team, a power of two with ROWS * UNITS <= 1024
//   CLUSTERED  whether a team is a thread block cluster
//   TERMS      float16 terms of each operand: 2 for precision="highest", and otherwise 1
//   IO         0 float32, 1 bfloat16, 2 float16
//   FLAGGED, TAPED, BACKWARD

constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }
constexpr int Min(int a, int b) { return a < b ? a : b; }

constexpr int GATES = jseq::KindOf(CELL).gates, PLANES = jseq::kGatePlanes;
constexpr bool HAS_C = jseq::KindOf(CELL).has_c, ADDS_PRODUCTS = jseq::KindOf(CELL).adds_products;
constexpr int STATES = 1 + HAS_C;
constexpr int BIASES = GATES + !ADDS_PRODUCTS;  // The candidate's is the last.

constexpr int THREADS = 256, WARPS = 8;
constexpr int TEAM = CeilDiv(HIDDEN, UNITS), PADDED = TEAM * UNITS, GROUPS = UNITS / 16;
constexpr int ITEMS = CeilDiv(ROWS * UNITS, THREADS), BANDS = CeilDiv(ROWS, 8);
constexpr int AHEAD = 4;  // steps, for prefetching
// A step's flag. A real one that is not CARRIED starts from zeros.
constexpr int MASKED = 0, CARRIED = 2;

#if IO == 0
using Io = float;
DEVICE float Widen(Io v) { return v; }
DEVICE Io Narrow(float v) { return v; }
#else
using Io = unsigned short;
DEVICE float Widen(Io v) { return IO == 1 ? __uint_as_float(unsigned(v) << 16) : FromHalf(v); }
DEVICE Io Narrow(float v) { return IO == 1 ? ToBfloat(v) : ToHalf(v); }
#endif

// A team's piece of work, which is ROWS rows of one direction of one member of an ensemble, and
// this thread's place in it. A thread has ITEMS rows of one unit.
struct Job {
  static constexpr int ROW_STEP = THREADS / UNITS;  // between a thread's items
  int cell, direction, unit, row, batch;
  long long first, stride;  // the first step's place in [member, T, B], and the way to the next

  DEVICE Job(int job, int T, int B, bool backwards) : batch(B) {
    const int tiles = (B + ROWS - 1) / ROWS;
    cell = job / tiles, direction = cell % DIRECTIONS;
    unit = blockIdx.x * UNITS + threadIdx.x % UNITS;
    row = job % tiles * ROWS + threadIdx.x / UNITS;
    backwards ^= direction;
    first = ((long long)(cell / DIRECTIONS) * T + (backwards ? T - 1 : 0)) * B + row;
    stride = backwards ? -B : B;
  }
  DEVICE static bool HasItems() { return threadIdx.x < ROWS * UNITS; }
  DEVICE static int LocalRow(int item) { return threadIdx.x / UNITS + item * ROW_STEP; }
  DEVICE bool Exists(int item) const {
    return HasItems() && unit < HIDDEN && row + item * ROW_STEP < batch;
  }
  // An item's place in [member, D, B], and in [member, D, B, H].
  DEVICE size_t Row(int item) const { return size_t(cell) * batch + row + item * ROW_STEP; }
  DEVICE size_t State(int item) const { return Row(item) * HIDDEN + unit; }
};
