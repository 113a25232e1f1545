// One decode step of a Llama-like model, from tokens to logits, as a warp-specialised persistent kernel with one block
// on each SM. A block owns every BLOCKS-th tile of each GEMV, and keeps its part of the residual stream on chip.
//
// The step is bound by reading the weights, so the plan is never to stop reading. Producer warps stream the block's
// weights and KV cache through a pipeline in shared memory (load_pipeline.cuh). Eight consumer warps run the ops below,
// and between ops wait only for the very words that they need (activation_buffers.cuh).
#include "attention.cuh"
#include "gemv.cuh"

static_assert(STAGES * STAGE_BYTES + sizeof(DecodeStorage) <= SHARED_BYTES);

// Adds to this thread's part of the residual stream, and stores the sum for the other blocks.
DEVICE void add_residual(DecodeConsumer& consumer, int tile, float2 y, u32 (&dst)[BATCH][HIDDEN / 2]) {
  float2& residual = consumer.smem.residual[tile / BLOCKS][threadIdx.x];
  residual.x += y.x, residual.y += y.y;
  store_relaxed(&dst[epilogue_seq()][tile * TILE_ROWS / 2 + epilogue_pair()], Half::pack(residual.x, residual.y));
}

DEVICE void embed(DecodeConsumer& consumer, LayerActivations& acts) {
  if (!is_epilogue_thread()) return;
  u64 token = consumer.args.tokens[epilogue_seq()];
  if (token >= NUM_EMBEDDINGS) *consumer.args.fault = BAD_TOKEN, token = 0;
  const u32* pairs = reinterpret_cast<const u32*>(consumer.args.embedding + token * HIDDEN);
  for (int tile = blockIdx.x; tile < OutGemv::TILES; tile += BLOCKS) {
    consumer.smem.residual[tile / BLOCKS][threadIdx.x] = {};
    add_residual(consumer, tile, unpack(pairs[tile * TILE_ROWS / 2 + epilogue_pair()]), acts.input);
  }
}

DEVICE void run_layer(
    DecodeConsumer& consumer, const LayerParams& layer, LayerActivations& acts, LayerActivations& next_acts) {
  gemv<true>(consumer, QkvGemv{layer}, acts.input, layer.attention_norm, [&](int tile, float2 y) {
    store_relaxed(&acts.qkv[epilogue_seq()][tile * TILE_ROWS / 2 + epilogue_pair()], Half::pack(y.x, y.y));
  });
  for_each_split(consumer.args, layer, consumer.smem.starts, [&](DecodeSplit split) {
    attend(consumer, layer, acts, split);
  });
  gemv<false>(consumer, OutGemv{layer.out}, acts.attention_out, nullptr, [&](int tile, float2 y) {
    add_residual(consumer, tile, y, acts.mlp_input);
  });
  gemv<true>(consumer, GateUpGemv{layer}, acts.mlp_input, layer.mlp_norm, [&](int tile, float2 gate_up) {
    const float low = activate<ACTIVATION>(gate_up.x).value * gate_up.y;
    const float high = __shfl_down_sync(0xffu << lane() / 8 * 8, low, 1, 8);
    if (lane() % 2 == 0)
      store_relaxed(
          &acts.intermediate[epilogue_seq()][tile * TILE_ROWS / 4 + epilogue_pair() / 2], Half::pack(low, high));
  });
  gemv<false>(consumer, DownGemv{layer.down}, acts.intermediate, nullptr, [&](int tile, float2 y) {
    add_residual(consumer, tile, y, next_acts.input);
  });
}

DEVICE void run_consumer(DecodeConsumer consumer) {
  __builtin_assume(threadIdx.x < CONSUMER_THREADS);
  const DecodeArgs& args = consumer.args;
  LayerActivations* acts = activation_buffer(args);
  embed(consumer, acts[0]);
  reset_next_buffer(args);
#pragma unroll 1
  for (int i = 0; i < LAYERS; i++) run_layer(consumer, consumer.smem.layers[i], acts[i], acts[i + 1]);
  gemv<true>(consumer, LmHeadGemv{args.lm_head}, acts[LAYERS].input, args.norm, [&](int tile, float2 y) {
    const float2 rounded = unpack(Half::pack(y.x, y.y));  // to 16 bits, like the model's own logits
    const int token = tile * TILE_ROWS + 2 * epilogue_pair();
    if (token < VOCAB_SIZE) args.logits[epilogue_seq() * VOCAB_SIZE + token] = rounded.x;
    if (token + 1 < VOCAB_SIZE) args.logits[epilogue_seq() * VOCAB_SIZE + token + 1] = rounded.y;
  });
}

DEVICE void run_producer(const DecodeArgs& args, const DecodeStorage& smem, DecodeProducer producer) {
#pragma unroll 1
  for (const LayerParams& layer : smem.layers) {
    producer.load_weights(QkvGemv{layer});
    for_each_split(args, layer, smem.starts, [&](DecodeSplit split) { producer.load_kv(args, layer, split); });
    producer.load_weights(OutGemv{layer.out});
    producer.load_weights(GateUpGemv{layer});
    producer.load_weights(DownGemv{layer.down});
  }
  producer.load_weights(LmHeadGemv{args.lm_head});
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + 32 * PRODUCER_WARPS, 1)
decode_megakernel(const __grid_constant__ DecodeArgs args) {
  extern __shared__ __align__(128) char memory[];
  DecodeStorage& smem = *reinterpret_cast<DecodeStorage*>(memory + STAGES * STAGE_BYTES);
  const Barrier barriers = {shared_address(smem.barriers)};
  if (threadIdx.x < 2 * STAGES) barriers[threadIdx.x].init(threadIdx.x < STAGES ? PRODUCER_WARPS : CONSUMER_WARPS);
  for (int i = threadIdx.x; i < sizeof(smem.layers) / 8; i += blockDim.x)
    reinterpret_cast<u64*>(smem.layers)[i] = reinterpret_cast<const u64*>(args.layers)[i];
  if (threadIdx.x < BATCH) smem.starts[threadIdx.x] = args.starts[threadIdx.x];
  const bool running = threadIdx.x < BATCH && (!args.running || args.running[threadIdx.x]);
  publish_barriers<1>();
  if (!__syncthreads_or(running)) return;
  const LoadPipeline pipeline = {shared_address(memory), barriers, barriers[STAGES]};
  if (warp() < CONSUMER_WARPS) run_consumer({args, smem, pipeline, {args.fault}});
  else run_producer(args, smem, DecodeProducer(args, pipeline));
}
