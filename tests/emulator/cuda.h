// CUDA's keywords, types and intrinsics for g++, and what ptx.py's translations call. It includes no standard header,
// since a kernel may use their names, as it may under NVRTC.
#pragma once

namespace emulator {
using U8 = unsigned char;
using U16 = unsigned short;
using U32 = unsigned;
using U64 = unsigned long long;
template <typename T> using Same = T;

constexpr U32 SHARED_BASE = 1024;  // a GPU reserves the first kilobyte
enum class Format { bf16, f16 };
enum class Reduction { add, min, max, signed_min, signed_max, bit_or, bit_and, match };
struct Index { U32 x, y, z; };
extern Index thread_index, block_index, block_size, grid_size;
extern long long round_number;
extern bool has_progressed;
extern const int ARGUMENT_BYTES;

void run_kernel(const void* argument);
[[noreturn]] void fail(const char* format, ...);
void yield();
char* in_shared(U64 address, U32 bytes, U32 alignment);
char* in_global(U64 address, U32 bytes, U32 alignment);
U32 shared_address(const void* pointer);
U64 shuffle(U32 mask, U64 value, int source);
U32 reduce(U32 mask, Reduction reduction, U32 value);
int bar_sync(U32 id, U32 count = 0, bool vote = false);  // returns the number of votes
void bar_arrive(U32 id, U32 count);
void mbarrier_init(U32 address, int count);
void mbarrier_update(U32 address, int arrivals, int bytes);
inline void mbarrier_arrive(U32 address, int count = 1) { mbarrier_update(address, count, 0); }
bool mbarrier_try_wait(U32 address, U32 parity);
void copy_bulk(U32 dst, U64 src, U32 bytes, U32 barrier);
void copy_async(U32 dst, U64 src, U32 bytes, U32 src_bytes = ~0u);
void arrive_after_copies(U32 barrier);
void ldmatrix(bool transposed, U32&, U32&, U32&, U32&, U32 address);
void mma(Format, float&, float&, float&, float&, U32, U32, U32, U32, U32, U32, float, float, float, float);

template <typename To, typename From>
inline To bits_as(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
template <typename To, typename From> inline void assign(To& to, From from) { to = bits_as<To>(from); }

template <typename Word>
inline void load(auto space, U64 address, auto&... values) {
  constexpr U32 BYTES = sizeof(Word) * sizeof...(values);
  const Word* src = (const Word*)space(address, BYTES, BYTES);
  (assign(values, *src++), ...);
}
template <typename Word>
inline void store(auto space, U64 address, auto... values) {
  constexpr U32 BYTES = sizeof(Word) * sizeof...(values);
  Word* dst = (Word*)space(address, BYTES, BYTES);
  (assign(*dst++, values), ...), has_progressed = true;
}

// As on a GPU, every NaN converts to 0x7fff.
inline float from_bf16(U16 x) { return bits_as<float>(U32(x) << 16); }
inline U16 to_bf16(float x) { return x != x ? 0x7fff : (bits_as<U32>(x) + 0x7fff + (bits_as<U32>(x) >> 16 & 1)) >> 16; }
float from_f16(U16 x);
U16 to_f16(float x);
inline U16 to_e4m3(float x) {  // saturating. Scaled by 2^-120, its exponent and its subnormals line up with a float's.
  const U32 bits = bits_as<U32>(x * 0x1p-120f), size = bits & 0x7fffffff;
  const U32 code = (size + 0x7ffff + (size >> 20 & 1)) >> 20;
  return x != x ? 0x7f : bits >> 31 << 7 | (code < 126 ? code : 126);
}

template <auto TO, auto FROM>
inline U32 fma_pairs(U32 a, U32 b, U32 c) {
  return TO(FROM(a) * FROM(b) + FROM(c)) | U32(TO(FROM(a >> 16) * FROM(b >> 16) + FROM(c >> 16))) << 16;
}
inline U32 max_abs_pairs(U32 a, U32 b) {
  const auto larger = [&](U32 bits) { return (a & bits) > (b & bits) ? a & bits : b & bits; };
  return larger(0x7fff) | larger(0x7fff0000) | ((a ^ b) & 0x80008000);
}
inline U32 lop3(U32 a, U32 b, U32 c, U32 table) {
  U32 result = 0;
  for (int i = 0; i < 8; i++)
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}
inline U32 dp4a(U32 a, U32 b, U32 sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}
inline U32 prmt(U32 a, U32 b, U32 selectors) {
  U32 result = 0;
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    const signed char byte = (U64(b) << 32 | a) >> 8 * (selectors & 7);
    result |= U32(U8(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

template <typename Argument> constexpr int argument_bytes(void (*)(Argument)) { return sizeof(Argument); }
template <typename Argument> void call(void (*kernel)(Argument), const void* argument) { kernel(*(Argument*)argument); }
}  // namespace emulator

#ifndef EMULATOR_RUNTIME
#define EMULATOR_ENTRY(kernel)                                           \
  const int emulator::ARGUMENT_BYTES = emulator::argument_bytes(kernel); \
  void emulator::run_kernel(const void* argument) { emulator::call(kernel, argument); }

#define __device__
#define __host__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(fact) ((fact) ? void() : emulator::fail("a false assumption: %s", #fact))
#define __isGlobal(pointer) true
#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size

#define EMULATOR_VECTORS(name, T)                              \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };           \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };     \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(uint, unsigned) EMULATOR_VECTORS(int, int) EMULATOR_VECTORS(float, float)

extern "C" {
float fabsf(float), fminf(float, float), fmaxf(float, float), fmaf(float, float, float), sqrtf(float), expf(float),
    exp2f(float), logf(float), log2f(float), log1pf(float), tanhf(float), erff(float), floorf(float), rintf(float);
int abs(int), printf(const char*, ...);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float normcdff(float x) { return (1 + erff(x * 0.70710678f)) / 2; }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
template <typename A, typename B> constexpr auto min(A a, B b) -> decltype(a + b) { return a < b || b != b ? a : b; }
template <typename A, typename B> constexpr auto max(A a, B b) -> decltype(a + b) { return a > b || b != b ? a : b; }

inline float __uint_as_float(unsigned x) { return emulator::bits_as<float>(x); }
inline float __int_as_float(int x) { return emulator::bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return emulator::bits_as<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::bits_as<int>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned s) { return emulator::prmt(a, b, s & 0x7777); }
inline unsigned long __cvta_generic_to_shared(const void* pointer) { return emulator::shared_address(pointer); }
inline long long clock64() { return emulator::round_number; }
inline void __nanosleep(unsigned) { emulator::yield(); }
inline void __threadfence() {}
inline void __trap() { emulator::fail("a trap"); }
template <typename T>
T __ldg(const T* src) { return *(T*)emulator::in_global(emulator::U64(src), sizeof(T), alignof(T)); }
template <typename T> T __ldcg(const T* src) { return __ldg(src); }

inline void __syncthreads() { emulator::bar_sync(0); }
inline int __syncthreads_or(int vote) { return emulator::bar_sync(0, 0, vote) > 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::shuffle(mask, 0, 0); }

template <typename T>
auto __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const int lane = threadIdx.x % 32 / width * width + (source & width - 1);
  return emulator::bits_as<decltype(+value)>(emulator::shuffle(mask, emulator::bits_as<emulator::U64>(+value), lane));
}
#define EMULATOR_SHUFFLE(name, source, is_valid)                                         \
  template <typename T>                                                                  \
  auto __shfl_##name##_sync(unsigned mask, T value, int delta, int width = 32) {         \
    const int lane = threadIdx.x % 32, first = lane / width * width, from = source;      \
    return __shfl_sync(mask, value, is_valid ? from : lane);                             \
  }
EMULATOR_SHUFFLE(xor, lane ^ delta, from < first + width)
EMULATOR_SHUFFLE(down, lane + delta, from < first + width)
EMULATOR_SHUFFLE(up, lane - delta, from >= first)

#define EMULATOR_REDUCTION(name, T, reduction) \
  inline T name(unsigned mask, T value) { return emulator::reduce(mask, emulator::Reduction::reduction, value); }
EMULATOR_REDUCTION(__reduce_add_sync, unsigned, add) EMULATOR_REDUCTION(__reduce_add_sync, int, add)
EMULATOR_REDUCTION(__reduce_min_sync, unsigned, min) EMULATOR_REDUCTION(__reduce_min_sync, int, signed_min)
EMULATOR_REDUCTION(__reduce_max_sync, unsigned, max) EMULATOR_REDUCTION(__reduce_max_sync, int, signed_max)
EMULATOR_REDUCTION(__reduce_or_sync, unsigned, bit_or) EMULATOR_REDUCTION(__reduce_and_sync, unsigned, bit_and)
EMULATOR_REDUCTION(__match_any_sync, unsigned, match)
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return __reduce_or_sync(mask, unsigned(!!vote) << threadIdx.x % 32);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return !__any_sync(mask, !vote); }
#endif
