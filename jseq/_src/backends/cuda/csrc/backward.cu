// The backward recurrence of one layer, all steps in one launch. Shapes are as in forward.cu.

KERNEL recurrence(const float* __restrict__ tape0, const float* __restrict__ tape1,
                  const float* __restrict__ states0, const float* __restrict__ states1,
                  const uint4* __restrict__ packed, const float* __restrict__ unscale,
                  const Io* __restrict__ dy, const float* __restrict__ dh_last,
                  const float* __restrict__ dc_last, const unsigned char* __restrict__ flags,
                  Io* __restrict__ d_products0, Io* __restrict__ d_products1,
                  Io* __restrict__ d_recurrent0,  // of h U, unless the cell adds its products
                  Io* __restrict__ d_recurrent1,
                  float* __restrict__ d_bias,  // [E, D, B, BIASES, H], to be summed over B
                  float* __restrict__ dh0, float* __restrict__ dc0, unsigned* scratch, int T, int B,
                  int jobs, int reverse) {
  // A block multiplies its own units' gate gradients into a share of every unit's dh. A warp holds
  // every 8th 16 units.
  constexpr int TILES = CeilDiv(PADDED / 16, WARPS), DEPTH = GROUPS * GATES;
  constexpr int STRIDE = StagedStride(DEPTH * 16), PLANE = ROWS * STRIDE;
  constexpr int WIDTH = TEAM == 1 ? UNITS + 4 : UNITS, SHARES = Min(TEAM, 1024 / (ROWS * UNITS));
  // [TERMS][ROWS][STRIDE], [GROUPS][8 * BANDS] and [SHARES][ROWS][WIDTH]
  Half* staged = reinterpret_cast<Half*>(SharedMemory() + Mail::SHARED_BYTES);
  float* factors = reinterpret_cast<float*>(staged + TERMS * PLANE);
  float* sums = factors + GROUPS * 8 * BANDS;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  const int local = threadIdx.x % UNITS;
  Mail mail(scratch);
  for (int n = threadIdx.x; n < GROUPS * 8 * BANDS; n += THREADS) factors[n] = 0;
  __syncthreads();

  for (int index = blockIdx.y; index < jobs; index += gridDim.y) {
    const Job job(index, T, B, !reverse);
    const float* tape = (job.direction ? tape1 : tape0) + job.unit;
    const float* memory = (job.direction ? states1 : states0) + HAS_C * HIDDEN + job.unit;
    Io* d_products = (job.direction ? d_products1 : d_products0) + job.unit;
    Io* d_recurrent = (job.direction ? d_recurrent1 : d_recurrent0) + job.unit;
    uint4 weights[TILES * DEPTH][TERMS];
    LoadWeights(weights, packed, job.cell);
    const float undo = unscale[job.cell];
    float dh[ITEMS], dc[ITEMS], record[ITEMS][PLANES + 1] = {}, db[BIASES] = {};
    Io given[ITEMS] = {};
    unsigned char flag[ITEMS] = {};
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      dh[i] = job.Exists(i) ? dh_last[job.State(i)] : 0;
      dc[i] = job.Exists(i) && HAS_C ? dc_last[job.State(i)] : 0;
    }

    auto fetch = [&](long long at, bool prefetch) {
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        if (!job.Exists(i)) continue;
        const long long place = at + i * Job::ROW_STEP, later = place + AHEAD * job.stride;
        flag[i] = FLAGGED ? flags[place * DIRECTIONS + job.direction] : CARRIED;
        given[i] = dy[(place * DIRECTIONS + job.direction) * HIDDEN + job.unit];
        if (prefetch) Prefetch(dy + (later * DIRECTIONS + job.direction) * HIDDEN + job.unit);
#pragma unroll
        for (int k = 0; k < PLANES; ++k) {
          record[i][k] = tape[(place * PLANES + k) * HIDDEN];
          if (prefetch) Prefetch(tape + (later * PLANES + k) * HIDDEN);
        }
        record[i][PLANES] = memory[place * STATES * HIDDEN];
        if (prefetch) Prefetch(memory + later * STATES * HIDDEN);
      }
    };

    long long at = job.first;
    fetch(at, AHEAD < T);
#pragma unroll 1
    for (int step = 0; step < T; ++step, at += job.stride) {
      if (job.HasItems()) {
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) {
          const bool real = flag[i] != MASKED, carried = flag[i] == CARRIED;
          float dx[GATES], dr[GATES], dh_new = dh[i] + Widen(given[i]), dc_new = dc[i];
          Cell::StepBack(record[i], dh_new, dc_new, dx, dr);
          if (real) dh[i] = carried ? dh_new : 0, dc[i] = carried ? dc_new : 0;
          // Gradients have any size, so each 16 units of a row are scaled into float16's range by a
          // power of two.
          unsigned largest = 15u << 23;
#pragma unroll
          for (int k = 0; k < GATES; ++k) {
            if (!real) dx[k] = dr[k] = 0;
            if (carried) largest = max(largest, __float_as_uint(dr[k]) & 0x7f800000u);
          }
          const float unit = __uint_as_float(MaxOverHalfWarp(largest) - (14u << 23));
          if (local % 16 == 0) factors[local / 16 * 8 * BANDS + job.LocalRow(i)] = unit * undo;
#pragma unroll
          for (int k = 0; k < GATES; ++k) {
            Stage(staged + job.LocalRow(i) * STRIDE + (local / 16 * GATES + k) * 16 + local % 16,
                  PLANE, carried ? dr[k] * InversePowerOfTwo(unit) : 0);
          }
          if (!job.Exists(i)) continue;
#pragma unroll
          for (int k = 0; k < GATES; ++k) {
            const long long place = ((at + i * Job::ROW_STEP) * GATES + k) * HIDDEN;
            d_products[place] = Narrow(dx[k]);
            if (!ADDS_PRODUCTS) d_recurrent[place] = Narrow(dr[k]);
            db[k] += dx[k];
          }
          if (!ADDS_PRODUCTS) db[BIASES - 1] += dr[GATES - 1];
        }
        if (step + 1 < T) fetch(at + job.stride, step + 1 + AHEAD < T);
      }
      __syncthreads();

#pragma unroll 1
      for (int band = 0; band < BANDS; ++band) {
        const Half* from = staged + (band * 8 + g) % ROWS * STRIDE + 4 * q;
        float sum[TILES][4] = {};
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
          const float* factor = factors + (group * BANDS + band) * 8 + 2 * q;
#pragma unroll
          for (int tile = 0; tile < TILES; ++tile) {
            float part[4] = {};
#pragma unroll
            for (int k = group * GATES; k < (group + 1) * GATES; ++k) {
              Multiply(part, weights[tile * DEPTH + k], from + k * 16, PLANE);
            }
#pragma unroll
            for (int n = 0; n < 4; ++n) sum[tile][n] += part[n] * factor[n % 2];
          }
        }
#pragma unroll
        for (int n = 0; n < TILES * 4; ++n) {
          const int unit = (n / 4 * WARPS + warp) * 16 + g + n / 2 % 2 * 8;
          const int row = band * 8 + 2 * q + n % 2;
          if (unit >= PADDED || row >= ROWS) continue;
          if (TEAM == 1) {
            sums[row * WIDTH + unit] = sum[n / 4][n % 4];
          } else {
            mail.Send(unit / UNITS, (blockIdx.x * ROWS + row) * UNITS + unit % UNITS,
                      sum[n / 4][n % 4]);
          }
        }
      }
      if (TEAM > 1) {
        float total[4] = {};  // All of a thread's chunks belong to the same row and units.
        mail.Receive([&](int, const float (&values)[4]) {
#pragma unroll
          for (int k = 0; k < 4; ++k) total[k] += values[k];
        });
        reinterpret_cast<float4*>(sums)[threadIdx.x] = {total[0], total[1], total[2], total[3]};
      }
      __syncthreads();

#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
#pragma unroll
        for (int share = 0; share < SHARES; ++share) {
          if (job.HasItems()) dh[i] += sums[(share * ROWS + job.LocalRow(i)) * WIDTH + local];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (!job.Exists(i)) continue;
      dh0[job.State(i)] = dh[i];
      if (HAS_C) dc0[job.State(i)] = dc[i];
#pragma unroll
      for (int k = 0; k < BIASES; ++k) {
        d_bias[(job.Row(i) * BIASES + k) * HIDDEN + job.unit] = i == 0 ? db[k] : 0;
      }
    }
  }
  mail.Close();
}
