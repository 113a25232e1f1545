// The experiments' kernels in CUDA C++. In each of them, one thread computes one output element.

#ifndef TILE
#define TILE 1
#endif
constexpr int STEPS = 512;

__device__ long long thread_index() { return 1ll * blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void lab_cuda_add_kernel(float* sum, const float* a, const float* b, int count) {
  if (thread_index() < count) sum[thread_index()] = a[thread_index()] + b[thread_index()];
}

// Memory is read in sectors of 32 bytes. From a stride of 8 floats, each thread of a warp needs a separate sector.
extern "C" __global__ void lab_strided_read_kernel(float* y, const float* x, int stride) {
  y[thread_index()] = x[thread_index() * stride];
}

// Each path is a separate loop, so that the compiler cannot merge them. A warp runs every path that any lane takes.
template <int PATH>
__device__ float run_path(int path, float x) {
  if (path == PATH) {
#pragma unroll 64
    for (int step = 0; step < STEPS; step++) x = x * 0.999f + 0.001f * PATH;
    return x;
  }
  if constexpr (PATH < 31) return run_path<PATH + 1>(path, x);
  return x;
}

// `group_size` consecutive threads take the same path, so warps diverge unless it is a multiple of 32.
extern "C" __global__ void lab_divergence_kernel(float* y, const float* x, int paths, int group_size) {
  y[thread_index()] = run_path<0>(int(thread_index()) / group_size % paths, x[thread_index()]);
}

// C = A @ B for row-major [n, n] matrices. Each thread reads its row of A and its column of B from global memory.
extern "C" __global__ void lab_naive_gemm_kernel(float* c, const float* a, const float* b, int n) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
  float acc = 0;
  for (int k = 0; k < n; k++) acc += a[row * n + k] * b[k * n + col];
  c[row * n + col] = acc;
}

// The same GEMM with shared-memory tiling. A block computes one [TILE, TILE] tile of C. It loads each tile of A and B
// once, and each value then serves TILE threads.
extern "C" __global__ void lab_smem_gemm_kernel(float* c, const float* a, const float* b, int n) {
  __shared__ float a_smem[TILE][TILE], b_smem[TILE][TILE];
  int y = threadIdx.y, x = threadIdx.x, row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;
  float acc = 0;
  for (int k_start = 0; k_start < n; k_start += TILE) {
    a_smem[y][x] = a[row * n + k_start + x];
    b_smem[y][x] = b[(k_start + y) * n + col];
    __syncthreads();  // both tiles are written before any thread reads them
    for (int k = 0; k < TILE; k++) acc += a_smem[y][k] * b_smem[k][x];  // [TILE, TILE] @ [TILE, TILE] -> [TILE, TILE]
    __syncthreads();  // all reads are done before the next step overwrites the tiles
  }
  c[row * n + col] = acc;
}
