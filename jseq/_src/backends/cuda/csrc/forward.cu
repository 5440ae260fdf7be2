// The forward recurrence of one layer, all steps in one launch. E is the size of an ensemble.

// What takes an h within [-1, 1] into float16's range.
constexpr float UNIT_SCALE = 1 << 14;

KERNEL recurrence(const Io* __restrict__ products0,         // x W, [E, T, B, G*H]
                  const Io* __restrict__ products1,         // the second direction's
                  const uint4* __restrict__ packed,         // U, scaled
                  const float* __restrict__ unscale,        // [E, D]
                  const float* __restrict__ bias,           // [E, D, BIASES, H]
                  const float* __restrict__ h0,             // [E, D, B, H]
                  const float* __restrict__ c0,             // likewise
                  const float* __restrict__ scales,         // [E, D, B], for each row of h0
                  const unsigned char* __restrict__ flags,  // [E, T, B, D]
                  Io* __restrict__ y,                       // [E, T, B, D, H]
                  float* __restrict__ h_last, float* __restrict__ c_last,
                  float* __restrict__ tape0,  // [E, T, B, PLANES, H]
                  float* __restrict__ tape1,
                  float* __restrict__ states0,  // [E, T, B, STATES, H]
                  float* __restrict__ states1, unsigned* scratch, int T, int B, int jobs,
                  int reverse) {
  // A warp holds every gate of 16 units, over one of SPLITS parts of h.
  constexpr int SPLITS = WARPS / GROUPS, DEPTH = CeilDiv(PADDED / 16, SPLITS);
  constexpr int STRIDE = StagedStride(SPLITS * DEPTH * 16), PLANE = ROWS * STRIDE;
  constexpr int WIDTH = GATES * UNITS + 4;
  // [TERMS][ROWS][STRIDE], and [SPLITS][ROWS][WIDTH]
  Half* staged = reinterpret_cast<Half*>(SharedMemory() + Mail::SHARED_BYTES);
  float* sums = reinterpret_cast<float*>(staged + TERMS * PLANE);
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  const int local = threadIdx.x % UNITS;
  Mail mail(scratch);
  for (int n = threadIdx.x; n < TERMS * PLANE; n += THREADS) staged[n] = 0;
  __syncthreads();

  for (int index = blockIdx.y; index < jobs; index += gridDim.y) {
    const Job job(index, T, B, reverse);
    const Io* products = (job.direction ? products1 : products0) + job.unit;
    float* tape = (job.direction ? tape1 : tape0) + job.unit;
    float* states = (job.direction ? states1 : states0) + job.unit;
    uint4 weights[DEPTH * GATES][TERMS];
    LoadWeights(weights, packed, job.cell);
    const float undo = unscale[job.cell];
    float b[BIASES], h[ITEMS], c[ITEMS], scale[ITEMS];
    Io input[ITEMS][GATES] = {};
    unsigned char flag[ITEMS] = {};
#pragma unroll
    for (int k = 0; k < BIASES; ++k) {
      b[k] = job.Exists(0) ? bias[(size_t(job.cell) * BIASES + k) * HIDDEN + job.unit] : 0;
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      h[i] = job.Exists(i) ? h0[job.State(i)] : 0;
      c[i] = job.Exists(i) && HAS_C ? c0[job.State(i)] : 0;
      scale[i] = job.Exists(i) ? scales[job.Row(i)] : 1;
    }

    // Sends h on, and asks for the inputs of the step at `at`, which are needed after its product.
    auto open_step = [&](long long at, bool prefetch) {
      if (!job.HasItems()) return;
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        if (TEAM == 1) {
          Stage(staged + job.LocalRow(i) * STRIDE + local, PLANE, h[i] * scale[i]);
        } else {
          mail.Broadcast(blockIdx.x * ROWS * UNITS + i * THREADS + threadIdx.x, h[i] * scale[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        if (!job.Exists(i)) continue;
        const long long place = at + i * Job::ROW_STEP;
        flag[i] = FLAGGED ? flags[place * DIRECTIONS + job.direction] : CARRIED;
#pragma unroll
        for (int k = 0; k < GATES; ++k) {
          input[i][k] = products[(place * GATES + k) * HIDDEN];
          if (prefetch) Prefetch(products + ((place + AHEAD * job.stride) * GATES + k) * HIDDEN);
        }
      }
    };

    long long at = job.first;
    open_step(at, AHEAD < T);
#pragma unroll 1
    for (int step = 0; step < T; ++step, at += job.stride) {
      if (TEAM > 1) {
        mail.Receive([&](int word, const float (&values)[4]) {
          const int row = word / UNITS % ROWS, unit = word / (ROWS * UNITS) * UNITS + word % UNITS;
          StageFour(staged + row * STRIDE + unit, PLANE, values);
        });
      }
      __syncthreads();

#pragma unroll 1
      for (int band = 0; band < BANDS; ++band) {
        float sum[GATES][4] = {};
        const Half* from =
            staged + (band * 8 + g) % ROWS * STRIDE + warp / GROUPS * DEPTH * 16 + 4 * q;
#pragma unroll
        for (int n = 0; n < DEPTH * GATES; ++n) {
          Multiply(sum[n % GATES], weights[n], from + n / GATES * 16, PLANE);
        }
        float* to =
            sums + (warp / GROUPS * ROWS + band * 8 + 2 * q) * WIDTH + warp % GROUPS * 16 + g;
#pragma unroll
        for (int n = 0; n < GATES * 4; ++n) {
          if (2 * q + n % 2 >= ROWS) continue;
          to[n % 2 * WIDTH + n / 4 * UNITS + n / 2 % 2 * 8] = sum[n / 4][n % 4];
        }
      }
      __syncthreads();

      float out[ITEMS], record[ITEMS][PLANES + STATES];
      if (job.HasItems()) {
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) {
          const bool real = flag[i] != MASKED, carried = flag[i] == CARRIED;
          const float factor = undo * InversePowerOfTwo(scale[i]);
          float x[GATES], r[GATES];
#pragma unroll
          for (int k = 0; k < GATES; ++k) {
            float total = 0;
#pragma unroll
            for (int split = 0; split < SPLITS; ++split) {
              total += sums[(split * ROWS + job.LocalRow(i)) * WIDTH + k * UNITS + local];
            }
            r[k] = carried ? total * factor : 0;
            x[k] = Widen(input[i][k]) + b[k];
          }
          float h_new = carried ? h[i] : 0, c_new = carried ? c[i] : 0;
          Cell::Step(x, r, b[BIASES - 1], h_new, c_new, record[i]);
          out[i] = real ? h_new : 0;
          if (real) h[i] = h_new, c[i] = c_new;
          // A large first state must not cost the steps that are free of it their precision.
          if (real && (Cell::BOUNDS_H || !carried)) scale[i] = UNIT_SCALE;
        }
      }
      if (step + 1 < T) open_step(at + job.stride, step + 1 + AHEAD < T);
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        if (!job.Exists(i)) continue;
        const long long place = at + i * Job::ROW_STEP;
        y[(place * DIRECTIONS + job.direction) * HIDDEN + job.unit] = Narrow(out[i]);
        if (!TAPED) continue;
#pragma unroll
        for (int k = 0; k < PLANES; ++k) tape[(place * PLANES + k) * HIDDEN] = record[i][k];
#pragma unroll
        for (int k = 0; k < STATES; ++k) {
          states[(place * STATES + k) * HIDDEN] = record[i][PLANES + k];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (job.Exists(i)) h_last[job.State(i)] = h[i];
      if (job.Exists(i) && HAS_C) c_last[job.State(i)] = c[i];
    }
  }
  mail.Close();
}
