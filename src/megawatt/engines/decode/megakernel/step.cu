// One step of a Llama-like decoder, from tokens to logits: one persistent block to a multiprocessor.
//
// The step is bound by reading the weights, so the plan is never to stop reading. Loader warps stream each block's
// part of them, and of the cache, through a ring of pages (pages.cuh). Eight worker warps go through the stages below,
// and between stages wait only for the very words that they need (mail.cuh).
#include "attention.cuh"
#include "product.cuh"

static_assert(SLOTS * PAGE_BYTES + sizeof(Desk) <= SHARED_BYTES);

// Adds to this thread's part of the residual stream, and sends that on.
DEVICE void add_to_stream(Worker& worker, int tile, float2 change, u32 (&to)[BATCH][HIDDEN / 2]) {
  float2& own = worker.desk.stream[tile / BLOCKS][threadIdx.x];
  own.x += change.x, own.y += change.y;
  send(&to[own_vector()][tile * LINES / 2 + own_pair()], Half::pack(own.x, own.y));
}

DEVICE void embed(Worker& worker, Mail& mail) {
  if (!finishes()) return;
  u64 token = worker.step.tokens[own_vector()];
  if (token >= EMBEDDINGS) *worker.step.fault = BAD_TOKEN, token = 0;
  const u32* pairs = reinterpret_cast<const u32*>(worker.step.embedding + token * HIDDEN);
  for (int tile = blockIdx.x; tile < Out::TILES; tile += BLOCKS) {
    worker.desk.stream[tile / BLOCKS][threadIdx.x] = {};
    add_to_stream(worker, tile, unpack(pairs[tile * LINES / 2 + own_pair()]), mail.input);
  }
}

DEVICE void run_layer(Worker& worker, const Layer& layer, Mail& mail, Mail& next) {
  multiply<true>(worker, Qkv{layer}, mail.input, layer.attention_norm, [&](int tile, float2 sums) {
    send(&mail.qkv[own_vector()][tile * LINES / 2 + own_pair()], Half::pack(sums.x, sums.y));
  });
  for_each_share(worker.step, layer, worker.desk.starts, [&](Share share) { attend(worker, layer, mail, share); });
  multiply<false>(worker, Out{layer.out}, mail.attended, nullptr, [&](int tile, float2 sums) {
    add_to_stream(worker, tile, sums, mail.middle);
  });
  multiply<true>(worker, GateUp{layer}, mail.middle, layer.mlp_norm, [&](int tile, float2 sums) {
    const float own = activate<ACTIVATION>(sums.x).value * sums.y;
    const float other = __shfl_down_sync(0xffu << lane() / 8 * 8, own, 1, 8);
    if (lane() % 2 == 0) send(&mail.inner[own_vector()][tile * LINES / 4 + own_pair() / 2], Half::pack(own, other));
  });
  multiply<false>(worker, Down{layer.down}, mail.inner, nullptr, [&](int tile, float2 sums) {
    add_to_stream(worker, tile, sums, next.input);
  });
}

DEVICE void work(Worker worker) {
  __builtin_assume(threadIdx.x < WORKERS);
  const Step& step = worker.step;
  Mail* mail = mail_of(step);
  embed(worker, mail[0]);
  empty_next_mail(step);
#pragma unroll 1
  for (int i = 0; i < LAYERS; i++) run_layer(worker, worker.desk.layers[i], mail[i], mail[i + 1]);
  multiply<true>(worker, Head{step.head}, mail[LAYERS].input, step.norm, [&](int tile, float2 sums) {
    const float2 rounded = unpack(Half::pack(sums.x, sums.y));  // as the model's own are
    const int token = tile * LINES + 2 * own_pair();
    if (token < VOCABULARY) step.logits[own_vector() * VOCABULARY + token] = rounded.x;
    if (token + 1 < VOCABULARY) step.logits[own_vector() * VOCABULARY + token + 1] = rounded.y;
  });
}

DEVICE void load(const Step& step, const Desk& desk, Loader loader) {
#pragma unroll 1
  for (const Layer& layer : desk.layers) {
    loader.load_weights(Qkv{layer});
    for_each_share(step, layer, desk.starts, [&](Share share) { loader.load_cache(step, layer, share); });
    loader.load_weights(Out{layer.out});
    loader.load_weights(GateUp{layer});
    loader.load_weights(Down{layer.down});
  }
  loader.load_weights(Head{step.head});
}

extern "C" __global__ void __launch_bounds__(WORKERS + 32 * LOADERS, 1)
decode_megakernel(const __grid_constant__ Step step) {
  extern __shared__ __align__(128) char memory[];
  Desk& desk = *reinterpret_cast<Desk*>(memory + SLOTS * PAGE_BYTES);
  const Barrier barriers = {shared_address(desk.barriers)};
  if (threadIdx.x < 2 * SLOTS) barriers[threadIdx.x].init(threadIdx.x < SLOTS ? LOADERS : WARPS);
  for (int i = threadIdx.x; i < sizeof(desk.layers) / 8; i += blockDim.x)
    reinterpret_cast<u64*>(desk.layers)[i] = reinterpret_cast<const u64*>(step.layers)[i];
  if (threadIdx.x < BATCH) desk.starts[threadIdx.x] = step.starts[threadIdx.x];
  const bool running = threadIdx.x < BATCH && (!step.running || step.running[threadIdx.x]);
  publish_barriers<1>();
  if (!__syncthreads_or(running)) return;
  const Ring ring = {shared_address(memory), barriers, barriers[SLOTS]};
  if (warp() < WARPS) work({step, desk, ring, {step.fault}});
  else load(step, desk, Loader(step, ring));
}
