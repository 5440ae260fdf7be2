// Messages between a team's blocks. The lowest bit of each word says which round wrote it, so data
// is its own flag and no fence is needed. Two slots suffice: nobody sends round n + 2 before all
// have read round n.

constexpr int MESSAGE = PADDED * ROWS;  // words, as [sender][row][unit]
constexpr int CHUNKS = CeilDiv(MESSAGE, 4 * THREADS), POLLED = Min(CHUNKS, 8);

struct Mail {
  // In a cluster each block's box is in its own shared memory. Otherwise the boxes are in global
  // memory, where one serves a whole team in the forward pass.
  static constexpr int BOXES = BACKWARD && !CLUSTERED ? TEAM : 1,
                       SHARED_BYTES = CLUSTERED ? 8 * MESSAGE : 0;
  unsigned* slots;
  unsigned round = 0;

  DEVICE Mail(unsigned* global) {
    slots = CLUSTERED ? reinterpret_cast<unsigned*>(SharedMemory())
                      : global + size_t(blockIdx.y) * 2 * BOXES * MESSAGE;
    if (!CLUSTERED) return;
    for (int n = threadIdx.x; n < 2 * MESSAGE; n += THREADS) slots[n] = 0;
    SyncCluster();
  }
  DEVICE void Close() const {
    if (CLUSTERED) SyncCluster();
  }
  DEVICE unsigned Tag() const { return ~round >> 1 & 1; }  // The slots start as zeros.
  DEVICE unsigned* Box(int block) const {
    return slots + (round % 2 * BOXES + (BOXES > 1 ? block : 0)) * MESSAGE;
  }

  DEVICE void Send(int block, int at, float v) const {
    const unsigned word = (__float_as_uint(v) & ~1u) | Tag();
    CLUSTERED ? PokeShared(block, Box(block) + at, word) : Poke(Box(block) + at, word);
  }
  DEVICE void Broadcast(int at, float v) const {
#pragma unroll
    for (int block = 0; block < (CLUSTERED ? TEAM : 1); ++block) Send(block, at, v);
  }

  // Calls `take(first word's index, four values)` for this thread's share of a message, waiting for
  // each.
  template <typename Take>
  DEVICE void Receive(Take take) {
    const unsigned tag = Tag(), *box = Box(blockIdx.x);
#pragma unroll 1
    for (int first = 0; first < CHUNKS; first += POLLED) {
      uint4 words[POLLED];
      unsigned stale, tries = 0;
      do {
        // After seconds of waiting, an error is better than a hung GPU.
        if (++tries == 1 << 25) __trap();
        stale = 0;
#pragma unroll
        for (int n = 0; n < POLLED; ++n) {
          const int at = 4 * (threadIdx.x + (first + n) * THREADS);
          words[n] = at >= MESSAGE ? uint4{tag, tag, tag, tag}
                     : CLUSTERED   ? PeekShared(box + at)
                                   : Peek(box + at);
        }
#pragma unroll
        for (int n = 0; n < POLLED; ++n)
          stale |=
              (words[n].x ^ tag) | (words[n].y ^ tag) | (words[n].z ^ tag) | (words[n].w ^ tag);
      } while (stale & 1);
#pragma unroll
      for (int n = 0; n < POLLED; ++n) {
        const int at = 4 * (threadIdx.x + (first + n) * THREADS);
        const float values[4] = {
            __uint_as_float(words[n].x & ~1u), __uint_as_float(words[n].y & ~1u),
            __uint_as_float(words[n].z & ~1u), __uint_as_float(words[n].w & ~1u)};
        if (at < MESSAGE) take(at, values);
      }
    }
    ++round;
  }
};
