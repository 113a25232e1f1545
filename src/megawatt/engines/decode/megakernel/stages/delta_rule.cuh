// Gated DeltaNet between its projections. A block owns one key head of one column, with its value heads, so no other
// block touches its part of the convolution's tail or of the state. A head's state is in registers: a warp has an
// eighth of its rows, and a lane four of its columns.
#pragma once

#include "stages/base.cuh"

struct DeltaRuleConfig {
  Param first_block, out;
  HeadsConfig q, k, v, z, a, b;
  int key_heads, group, taps;  // `group` value heads share a key head
  float eps, offset;
  Param norm_weight, conv_weight, a_log, dt_bias;
  Param tails, kept, states, history, rows;  // a tail keeps `taps` inputs, or one fewer
};

template <DeltaRuleConfig C>
struct DeltaRule {
  static constexpr int DK = C.k.width, DV = C.v.width, WARP_ROWS = DK / CONSUMER_WARPS, HEADS = C.key_heads * C.group;
  static constexpr int CHANNELS = 2 * DK + C.group * DV, ITERS = ceil_div(CHANNELS, 2 * CONSUMER_THREADS);
  static constexpr int TOKENS = COLUMNS / ROWS;  // of a row
  Params params;

  // delta_rule.py bounds its size.
  struct Scratch {
    alignas(16) float mixed[TOKENS][CHANNELS];  // q, k and v after the convolution
    float4 partials[2][CONSUMER_WARPS][DV / 4];
  };

  struct Task {
    int column, key_head;
    long long before, after;  // which of all tails or states is the row's, before this token and after it
  };

  DEVICE Task task_of(const Block& block, int column, int key_head) const {
    const int row = block.args.rows[column], length = block.args.lengths[column];
    const int history = params.integer(C.history), rows = params.integer(C.rows);
    return {column, key_head, length % history * rows + row, (length + 1) % history * rows + row};
  }

  template <typename Visit>
  DEVICE void for_each_task(const Block& block, Visit visit) const {
#pragma unroll 1
    for (int work = first_tile(params.integer(C.first_block)); work < ROWS * C.key_heads; work += BLOCKS)
      if (const Task task = task_of(block, work / C.key_heads, work % C.key_heads); block.is_active(task.column))
        visit(task);
  }

  DEVICE float4* state(long long which, int head) const {
    return params.pointer<float4>(C.states) + (which * HEADS + head) * (DK * DV / 4);
  }

  // Returns the index, among the whole layer's, of one of the block's channels.
  static DEVICE int channel(const Task& task, int own) {
    if (own < 2 * DK) return (own / DK * C.key_heads + task.key_head) * DK + own % DK;
    return 2 * C.key_heads * DK + task.key_head * C.group * DV + own - 2 * DK;
  }

  // Returns the last `taps` - 1 inputs.
  DEVICE u16* tail(long long which, int channel) const {
    const long long next_channel = which * (C.key_heads * CHANNELS) + channel + 1;
    return params.pointer<u16>(C.tails) + next_channel * params.integer(C.kept) - (C.taps - 1);
  }

  DEVICE void load(Producer& producer) const {
    for_each_task(producer, [&](const Task& task) {
      prefetch_range(state(task.before, task.key_head * C.group), C.group * DK * DV * 4);
      for (int own = 4 * (threadIdx.x - CONSUMER_THREADS); own < CHANNELS; own += 128 * PRODUCER_WARPS) {
        prefetch_to_l2(tail(task.before, channel(task, own)));
        Element<C.conv_weight>::prefetch(params, channel(task, own) * C.taps);
      }
      Element<C.norm_weight>::prefetch(params, min(4 * lane(), DV - 1));
      Element<C.a_log>::prefetch(params, task.key_head * C.group);
      Element<C.dt_bias>::prefetch(params, task.key_head * C.group);
    });
  }

  // What a token gives a value head, besides q, k and v.
  struct Gates {
    EarlyWord a, b, z[2];

    DEVICE void start() { a.start(), b.start(), z[0].start(), z[1].start(); }
  };

  // All that a value head needs but q, k and v. Its loads start when it is made.
  struct ValueHead {
    int head;
    float4 state[WARP_ROWS];
    Element<C.a_log> a_log;
    Element<C.dt_bias> dt_bias;
    Element<C.norm_weight> weights[4];
    Gates gates;

    static DEVICE bool has_columns() { return lane() < DV / 4; }
    static DEVICE int quad() { return min(lane(), DV / 4 - 1); }
    static DEVICE int index(int i) { return (warp_index() * WARP_ROWS + i) * (DV / 4) + quad(); }
  };

  DEVICE ValueHead load_head(const Block& block, const Task& task, int in_group) const {
    ValueHead x = {task.key_head * C.group + in_group};
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++) x.state[i] = __ldcg(state(task.before, x.head) + x.index(i));
    x.a_log = x.a_log.load(params, x.head), x.dt_bias = x.dt_bias.load(params, x.head);
#pragma unroll
    for (int i = 0; i < 4; i++) x.weights[i] = x.weights[i].load(params, 4 * x.quad() + i);
    x.gates = gates_of(block, task.column, x.head);
    return x;
  }

  DEVICE Gates gates_of(const Block& block, int column, int head) const {
    const u32 *a = head_words<C.a>(block, params, column, head), *b = head_words<C.b>(block, params, column, head);
    const u32* z = head_words<C.z>(block, params, column, head) + 2 * ValueHead::quad();
    return {{a}, {b}, {{z}, {z + 1}}};
  }

  DEVICE void compute(Consumer& consumer) const {
    for_each_task(consumer, [&](const Task& task) {
      Scratch& smem = consumer.scratch<Scratch>();
      ValueHead head = load_head(consumer, task, 0);
      convolve(consumer, task, smem);
      head.gates.start();
      sync_consumers();
#pragma unroll 1
      for (int in_group = 0;;) {
        step(consumer, task, smem, head, in_group);
        sync_consumers();  // the next head or stage overwrites the partial sums
        if (++in_group == C.group) break;
        head = load_head(consumer, task, in_group), head.gates.start();
      }
    });
  }

  // A thread takes pairs of channels, through all of the row's tokens. It alone reads and writes their tails.
  DEVICE void convolve(Consumer& consumer, const Task& task, Scratch& smem) const {
    auto own = [](int i) { return i / 2 * 2 * CONSUMER_THREADS + 2 * int(threadIdx.x) + i % 2; };
    u32 window[2 * ITERS][C.taps], words[TOKENS * ITERS];
    Element<C.conv_weight> weights[2 * ITERS][C.taps];
#pragma unroll
    for (int i = 0; i < 2 * ITERS; i++) {
      if (own(i) >= CHANNELS) continue;
#pragma unroll
      for (int j = 0; j < C.taps - 1; j++) window[i][j] = __ldcg(tail(task.before, channel(task, own(i))) + j);
#pragma unroll
      for (int j = 0; j < C.taps; j++) weights[i][j] = weights[i][j].load(params, channel(task, own(i)) * C.taps + j);
    }
    poll(words, consumer.timeout, [&](int i) -> const u32* {
      const int at = own(i % ITERS * 2), in_v = at - 2 * DK, column = task.column + i / ITERS;
      if (i >= ITERS && !consumer.is_active(column)) return nullptr;
      if (at < DK) return head_words<C.q>(consumer, params, column, task.key_head) + at / 2;
      if (in_v < 0) return head_words<C.k>(consumer, params, column, task.key_head) + (at - DK) / 2;
      if (at >= CHANNELS) return nullptr;
      return head_words<C.v>(consumer, params, column, task.key_head * C.group + in_v / DV) + in_v % DV / 2;
    });
#pragma unroll 1
    for (int token = 0; token < TOKENS; token++) {
      if (token && !consumer.is_active(token)) break;
      const long long after = token ? task_of(consumer, token, task.key_head).after : task.after;
#pragma unroll
      for (int i = 0; i < 2 * ITERS; i++) {
        if (own(i) >= CHANNELS) continue;
        window[i][C.taps - 1] = words[i / 2] >> i % 2 * 16;
        float sum = 0;
#pragma unroll
        for (int j = 0; j < C.taps; j++) sum += weights[i][j].value() * Half::unpack(window[i][j], 0);
        smem.mixed[token][own(i)] = sum * sigmoid(sum);
#pragma unroll
        for (int j = 0; j < C.taps; j++) {
          if (j > 0 || params.integer(C.kept) == C.taps) tail(after, channel(task, own(i)))[j - 1] = window[i][j];
          if (j > 0) window[i][j - 1] = window[i][j];
        }
      }
#pragma unroll
      for (int i = ITERS; i < TOKENS * ITERS; i++) words[i - ITERS] = words[i];
    }
  }

  // With S the decayed state, delta = beta * (v - k S), the new state is S + k^T delta, and the output is
  // q S + (q . k) delta. So one reduction over the old state gives both.
  DEVICE void step(Consumer& consumer, const Task& task, Scratch& smem, ValueHead& head, int in_group) const {
    const float *q = smem.mixed[task.column % TOKENS], *k = q + DK, *v = k + DK + in_group * DV + 4 * head.quad();
    float4 q_state = {}, k_state = {};
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++) {
      q_state = scaled_sum(1, q_state, q[warp_index() * WARP_ROWS + i], head.state[i]);
      k_state = scaled_sum(1, k_state, k[warp_index() * WARP_ROWS + i], head.state[i]);
    }
    if (head.has_columns())
      smem.partials[0][warp_index()][lane()] = q_state, smem.partials[1][warp_index()][lane()] = k_state;
    float q_q = 0, k_k = 0, q_k = 0;
    for (int i = lane(); i < DK; i += 32) q_q += q[i] * q[i], k_k += k[i] * k[i], q_k += q[i] * k[i];
    const float q_scale = rsqrtf((warp_reduce_sum(q_q) + L2_EPS) * DK), k_scale = rsqrtf(warp_reduce_sum(k_k) + L2_EPS);
    q_k = warp_reduce_sum(q_k) * q_scale * k_scale;
    const float a =
        Half::unpack(head.gates.a.wait(consumer.timeout), head_offset<C.a>(head.head) % 2) + head.dt_bias.value();
    const float decay = __expf(-__expf(head.a_log.value()) * (a > 20 ? a : log1pf(__expf(a))));
    const float beta = sigmoid(Half::unpack(head.gates.b.wait(consumer.timeout), head_offset<C.b>(head.head) % 2));
    sync_consumers();
    q_state = k_state = {};
#pragma unroll
    for (int i = 0; i < CONSUMER_WARPS; i++) {
      q_state = scaled_sum(1, q_state, 1, smem.partials[0][i][head.quad()]);
      k_state = scaled_sum(1, k_state, 1, smem.partials[1][i][head.quad()]);
    }
    const float4 delta = scaled_sum(beta, *reinterpret_cast<const float4*>(v), -beta * decay * k_scale, k_state);
    if (warp_index() == 0) store_output(consumer, task, head, scaled_sum(decay * q_scale, q_state, q_k, delta));
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++)
      if (head.has_columns())
        state(task.after, head.head)[head.index(i)] = head.state[i] =
            scaled_sum(decay, head.state[i], k[warp_index() * WARP_ROWS + i] * k_scale, delta);
  }

  DEVICE void store_output(Consumer& consumer, const Task& task, ValueHead& head, float4 y) const {
    const float squares = head.has_columns() ? y.x * y.x + y.y * y.y + y.z * y.z + y.w * y.w : 0;
    const float rstd = rsqrtf(warp_reduce_sum(squares) * (1.f / DV) + C.eps);
    u32* dst = consumer.buffer(params.integer(C.out)) + (task.column * HEADS + head.head) * (DV / 2) + 2 * lane();
    auto gated = [&](float x, int i, float z) {
      return x * rstd * (head.weights[i].value(1) + C.offset) * z * sigmoid(z);
    };
    EarlyWord(&z)[2] = head.gates.z;
    const float2 low = unpack(z[0].wait(consumer.timeout)), high = unpack(z[1].wait(consumer.timeout));
    if (!head.has_columns()) return;
    store_relaxed(dst, Half::pack(gated(y.x, 0, low.x), gated(y.y, 1, low.y)));
    store_relaxed(dst + 1, Half::pack(gated(y.z, 2, high.x), gated(y.w, 3, high.y)));
  }

  static constexpr float L2_EPS = 1e-6f;

  static DEVICE float4 scaled_sum(float a, float4 x, float b, float4 y) {
    return {a * x.x + b * y.x, a * x.y + b * y.y, a * x.z + b * y.z, a * x.w + b * y.w};
  }
};
