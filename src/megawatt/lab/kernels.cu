// The experiments' kernels in CUDA C++. A thread owns one output.

#ifndef TILE
#define TILE 1
#endif
constexpr int STEPS = 512;

__device__ long long own() { return 1ll * blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void add(float* sum, const float* a, const float* b, int count) {
  if (own() < count) sum[own()] = a[own()] + b[own()];
}

// Memory comes in sectors of 32 bytes. With a stride of 8 floats, each thread of a warp needs its own.
extern "C" __global__ void gather(float* y, const float* x, int stride) { y[own()] = x[own() * stride]; }

// Each path is another loop, so that the compiler cannot merge them. A warp runs each that any of its threads takes.
template <int PATH>
__device__ float follow(int path, float x) {
  if (path == PATH) {
#pragma unroll 64
    for (int step = 0; step < STEPS; step++) x = x * 0.999f + 0.001f * PATH;
    return x;
  }
  if constexpr (PATH < 31) return follow<PATH + 1>(path, x);
  return x;
}

// `run` neighbours take the same path.
extern "C" __global__ void branch(float* y, const float* x, int paths, int run) {
  y[own()] = follow<0>(int(own()) / run % paths, x[own()]);
}

extern "C" __global__ void product(float* c, const float* a, const float* b, int side) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < side; k++) sum += a[row * side + k] * b[k * side + col];
  c[row * side + col] = sum;
}

// The block loads a tile of each operand once, and each value then serves TILE threads.
extern "C" __global__ void tiled_product(float* c, const float* a, const float* b, int side) {
  __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
  int y = threadIdx.y, x = threadIdx.x, row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;
  float sum = 0;
  for (int start = 0; start < side; start += TILE) {
    a_tile[y][x] = a[row * side + start + x];
    b_tile[y][x] = b[(start + y) * side + col];
    __syncthreads();  // the tiles are whole
    for (int k = 0; k < TILE; k++) sum += a_tile[y][k] * b_tile[k][x];
    __syncthreads();  // and nobody still reads them
  }
  c[row * side + col] = sum;
}
