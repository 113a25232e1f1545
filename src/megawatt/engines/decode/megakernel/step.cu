// One decode step, from tokens to logits, as a warp-specialised persistent kernel with one block on each SM. The step
// is a list of stages (stages/), and a static schedule deals each stage's tiles to the blocks in turn.
//
// The step is bound by reading the weights, so the plan is never to stop reading. Producer warps run each stage's
// `load`, which streams weights and the KV cache through a ring in shared memory (load_pipeline.cuh). Eight consumer
// warps run its `compute`, and wait only for the very words that they need (activation_buffers.cuh).
#include "network.cuh"

static_assert(SLOTS * SLOT_BYTES + sizeof(DecodeStorage) <= SHARED_BYTES);

template <typename Role>
DEVICE void run_stages(Role role) {
  if (!role.active) return;
#pragma unroll 1
  for (const u32* words = role.smem.table; words < role.smem.table + TABLE_WORDS;) words += run_stage({words}, role);
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + 32 * PRODUCER_WARPS, 1)
decode_megakernel(const __grid_constant__ DecodeArgs args) {
  extern __shared__ __align__(128) char memory[];
  DecodeStorage& smem = *reinterpret_cast<DecodeStorage*>(memory + SLOTS * SLOT_BYTES);
  const Barrier barriers = {shared_address(smem.barriers)};
  const bool is_running = lane() < args.columns && (!args.running || args.running[IS_DRAFT ? 0 : lane()]);
  if (threadIdx.x < 2 * SLOTS) barriers[threadIdx.x].init(threadIdx.x < SLOTS ? READY_COUNT : CONSUMER_WARPS);
  for (int i = threadIdx.x; i < ceil_div(TABLE_WORDS, 4); i += blockDim.x)
    reinterpret_cast<uint4*>(smem.table)[i] = __ldg(args.table + i);
  fill_lookup_tables(args, smem);
  publish_barriers<1>();
  const LoadPipeline pipeline = {shared_address(memory), barriers, barriers[SLOTS]};
  const Block block = {args, smem, __ballot_sync(~0u, is_running)};
  if (warp() < CONSUMER_WARPS) {
    __builtin_assume(threadIdx.x < CONSUMER_THREADS);
    reset_stale_buffers(args);
    run_stages(Consumer{block, pipeline, {args.fault}});
  } else {
    run_stages(Producer(block, pipeline));
  }
}
