// The scheduler of the fibers, and the operations that involve several threads.
//
// In a round, each warp runs until all of its lanes wait. A lane runs alone from one synchronisation to the next. An
// asynchronous copy fills its destination with NaN when it is issued, and lands in a later round.
#include <dlfcn.h>
#include <execinfo.h>
#include <immintrin.h>
#include <signal.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#define EMULATOR_RUNTIME
#include "cuda.h"

// Saves the callee-saved registers and the stack pointer at `from`, and restores those of the stack `to`.
extern "C" void switch_stack(void** from, void* to);
asm(".text; switch_stack: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
    "mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

namespace emulator {
Index thread_index, block_index, block_size, grid_size;
long long round_number;
bool has_progressed;

namespace {
constexpr size_t STACK_BYTES = (128 << 10) + 320;  // not a multiple of a page, so that stacks spread over the cache
constexpr int MAX_IDLE_ROUNDS = 30000;

struct Warp;
using Collective = void (*)(Warp&, U32 lanes);

struct Thread {
  void *stack, *operands;
  Collective collective;
  U32 mask;
  int votes;
  long long copies_due;
};

struct NamedBarrier {
  U32 count;
  int votes;
  std::vector<std::pair<Warp*, int>> waiting;
  U32 arrived;
};

struct Block {
  U32 index, alive;
  char* shared;
  int copies;
  long long stalled_until;
  NamedBarrier barriers[16];
};

struct Warp {
  Block* block;
  U32 index, alive, runnable, yielded, converging;  // all but the index are masks of lanes
  long long stalled_until;
  Thread lanes[32];
};

struct Mbarrier {
  long long count : 16, pending : 17, bytes : 22;
  U64 phase : 1, mark : 8;
};
constexpr U64 INITIALISED = 0x5a;

Warp* warp;
int lane;
void* scheduler;
const void* argument;
U32 shared_bytes;
std::vector<U64> tensor_bounds;
std::multimap<long long, std::function<void()>> events;
std::string report;
bool is_seeded, is_deadlocked;
std::mt19937 generator;

Thread& self() { return warp->lanes[lane]; }
template <typename T> T& operands(Warp& warp, int lane) { return *static_cast<T*>(warp.lanes[lane].operands); }
template <typename Visit> void for_each_lane(U32 lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}
bool one_in(U32 n) { return is_seeded && generator() % n == 0; }
int random_rounds() { return is_seeded ? 1 + generator() % (1 << generator() % 8) : 1; }

void resume(Warp& next, int next_lane) {
  warp = &next, lane = next_lane, thread_index.x = 32 * next.index + lane, block_index.x = next.block->index;
  switch_stack(&scheduler, self().stack);
}

void suspend() {
  warp->runnable &= ~(1u << lane);
  switch_stack(&self().stack, scheduler);
  if (is_deadlocked) fail("a deadlock: waiting");
}

// Runs the collective that `leader` waits in, if all of its live lanes have arrived.
bool try_collective(int leader) {
  const Thread& first = warp->lanes[leader];
  const U32 lanes = first.mask & warp->alive;
  bool is_ready = (warp->converging & lanes) == lanes;
  if (is_ready)
    for_each_lane(lanes, [&](int i) {
      is_ready &= warp->lanes[i].mask == first.mask && warp->lanes[i].collective == first.collective;
    });
  if (is_ready) first.collective(*warp, lanes), warp->converging &= ~lanes, warp->runnable |= lanes;
  return is_ready;
}

void converge(U32 mask, void* operands, Collective collective) {
  if (!(mask >> lane & 1)) fail("a lane is not in its own mask, %08x", mask);
  self().mask = mask, self().operands = operands, self().collective = collective, warp->converging |= 1u << lane;
  if (!try_collective(lane)) suspend();
}

bool try_release(NamedBarrier& barrier) {
  if (barrier.arrived < (barrier.count ? barrier.count : warp->block->alive)) return false;
  for (auto [each, i] : barrier.waiting) each->runnable |= 1u << i, each->lanes[i].votes = barrier.votes;
  barrier.waiting.clear(), barrier.arrived = barrier.votes = 0;
  return has_progressed = true;
}

NamedBarrier& arrive_at(U32 id, U32 count) {
  if (id >= 16 || count % 32) fail("there is no barrier %u of %u threads", id, count);
  NamedBarrier& barrier = warp->block->barriers[id];
  if (barrier.arrived++ && barrier.count != count)
    fail("barrier %u has two counts, %u and %u", id, barrier.count, count);
  barrier.count = count;
  return barrier;
}

Mbarrier& mbarrier_at(U32 address) {
  Mbarrier& barrier = *reinterpret_cast<Mbarrier*>(in_shared(address, 8, 8));
  if (barrier.mark != INITIALISED) fail("an mbarrier is not initialised, or was overwritten");
  return barrier;
}

void update(Mbarrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals, barrier.bytes += bytes, has_progressed = true;
  if (barrier.pending < 0) fail("an mbarrier has too many arrivals in one phase");
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.count, barrier.phase ^= 1;
}

void schedule(long long round, auto event) {
  warp->block->copies++;
  events.emplace(round, [event, block = warp->block] { event(), block->copies--, has_progressed = true; });
}

void run_thread() {
  run_kernel(argument);
  Block& block = *warp->block;
  warp->alive &= ~(1u << lane), has_progressed = true;
  if (!--block.alive && block.copies) fail("a block exits with asynchronous copies in flight");
  for_each_lane(warp->converging, [](int i) { (warp->converging >> i & 1) && try_collective(i); });
  if (block.barriers[0].arrived) try_release(block.barriers[0]);
  suspend();
}

void run_warp(Warp& next) {
  if (std::max(next.stalled_until, next.block->stalled_until) > round_number) return;
  next.runnable |= next.yielded, next.yielded = 0;
  const int flip = is_seeded ? generator() % 32 : 0;
  // The limit lets other warps run while this one spins through collectives.
  for (int pass = 0; pass < 64 && next.runnable; pass++) {
    if (one_in(32)) return void(next.stalled_until = round_number + random_rounds());
    for (int i = 0; i < 32 && report.empty(); i++)
      if (next.runnable >> (i ^ flip) & 1) resume(next, i ^ flip);
  }
}

void run_grid(std::vector<Block>& blocks, std::vector<Warp>& warps) {
  std::vector<Warp*> order;
  for (Warp& each : warps) order.push_back(&each);
  auto is_alive = [](const Block& block) { return block.alive; };
  for (int idle = 0; report.empty() && std::any_of(blocks.begin(), blocks.end(), is_alive); round_number++) {
    for (has_progressed = false; !events.empty() && events.begin()->first <= round_number; events.erase(events.begin()))
      events.begin()->second();
    if (is_seeded) std::shuffle(order.begin(), order.end(), generator);
    for (Block& block : blocks)
      if (one_in(256)) block.stalled_until = round_number + 4 * random_rounds();
    for (Warp* each : order) run_warp(*each);
    is_deadlocked = (idle = has_progressed ? 0 : idle + 1) > MAX_IDLE_ROUNDS;
    // Lanes that wait for their own warp only follow from the others, so those are reported where there are any.
    for (Warp& each : warps)
      if (const U32 rest = each.alive & ~each.converging; is_deadlocked && each.alive)
        resume(each, __builtin_ctz(rest ? rest : each.alive));
  }
}
}  // namespace

void fail(const char* format, ...) {
  char text[512];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  report += "(" + std::to_string(block_index.x) + ", " + std::to_string(thread_index.x) + ")|" + text + "|";
  void* frames[48];
  Dl_info own, other;
  dladdr(&round_number, &own);
  for (int i = 0, count = backtrace(frames, 48); i < count; i++)
    if (dladdr(frames[i], &other) && other.dli_fbase == own.dli_fbase)
      snprintf(text, sizeof text, "%tx ", (char*)frames[i] - (char*)own.dli_fbase - 1), report += text;
  report += "\n";
  switch_stack(&self().stack, scheduler);
  __builtin_unreachable();
}

void yield() { warp->yielded |= 1u << lane, suspend(); }
float from_f16(U16 x) { return _cvtsh_ss(x); }
U16 to_f16(float x) { return x != x ? 0x7fff : _cvtss_sh(x, 0); }
U32 shared_address(const void* pointer) { return SHARED_BASE + ((const char*)pointer - warp->block->shared); }

char* in_shared(U64 address, U32 bytes, U32 alignment) {
  if (address % alignment) fail("a misaligned access to shared memory: %u bytes at %llu", bytes, address - SHARED_BASE);
  if (address < SHARED_BASE || address - SHARED_BASE + bytes > shared_bytes)
    fail("an access outside shared memory: %u bytes at %lld", bytes, address - SHARED_BASE);
  return warp->block->shared + (address - SHARED_BASE);
}

char* in_global(U64 address, U32 bytes, U32 alignment) {
  if (address % alignment) fail("a misaligned access to global memory: %u bytes at %#llx", bytes, address);
  const auto end = std::upper_bound(tensor_bounds.begin(), tensor_bounds.end(), address);
  if ((end - tensor_bounds.begin()) % 2 == 0 || address + bytes > *end)
    fail("an access outside every tensor: %u bytes at %#llx", bytes, address);
  return reinterpret_cast<char*>(address);
}

U64 shuffle(U32 mask, U64 value, int source) {
  struct Shuffle { U64 value, result; int source; } own = {value, 0, source};
  converge(mask, &own, [](Warp& warp, U32 lanes) {
    for_each_lane(lanes, [&](int i) {
      Shuffle& each = operands<Shuffle>(warp, i);
      each.result = lanes >> each.source & 1 ? operands<Shuffle>(warp, each.source).value : ~0ull;
    });
  });
  return own.result;
}

U32 reduce(U32 mask, Reduction reduction, U32 value) {
  struct Gather { U32 value, lanes, all[32]; } own = {value};
  converge(mask, &own, [](Warp& warp, U32 lanes) {
    U32 all[32];
    for_each_lane(lanes, [&](int i) { all[i] = operands<Gather>(warp, i).value; });
    for_each_lane(lanes, [&](int i) {
      operands<Gather>(warp, i).lanes = lanes, memcpy(operands<Gather>(warp, i).all, all, sizeof all);
    });
  });
  U32 result = reduction == Reduction::match ? 1u << lane : value;
  for_each_lane(own.lanes & ~(1u << lane), [&](int i) {
    switch (const U32 other = own.all[i]; reduction) {
      case Reduction::add: result += other; break;
      case Reduction::min: result = std::min(result, other); break;
      case Reduction::max: result = std::max(result, other); break;
      case Reduction::signed_min: result = std::min<int>(result, other); break;
      case Reduction::signed_max: result = std::max<int>(result, other); break;
      case Reduction::bit_or: result |= other; break;
      case Reduction::bit_and: result &= other; break;
      case Reduction::match: result |= U32(other == value) << i;
    }
  });
  return result;
}

void bar_arrive(U32 id, U32 count) { try_release(arrive_at(id, count)); }

int bar_sync(U32 id, U32 count, bool vote) {
  NamedBarrier& barrier = arrive_at(id, count);
  barrier.votes += vote, barrier.waiting.emplace_back(warp, lane);
  if (!try_release(barrier)) suspend();
  return self().votes;
}

void mbarrier_init(U32 address, int count) {
  *reinterpret_cast<Mbarrier*>(in_shared(address, 8, 8)) = {count, count, 0, 0, INITIALISED};
}

void mbarrier_update(U32 address, int arrivals, int bytes) { update(mbarrier_at(address), arrivals, bytes); }

bool mbarrier_try_wait(U32 address, U32 parity) {
  if (mbarrier_at(address).phase == parity % 2) yield();
  return mbarrier_at(address).phase != parity % 2;
}

void copy_bulk(U32 dst, U64 src, U32 bytes, U32 barrier) {
  if (bytes % 16) fail("a bulk copy of %u bytes, which is no multiple of 16", bytes);
  char *to = in_shared(dst, bytes, 16), *from = in_global(src, bytes, 16);
  memset(to, 0xff, bytes);
  schedule(round_number + random_rounds(), [=, ready = &mbarrier_at(barrier)] {
    memcpy(to, from, bytes), update(*ready, 0, -int(bytes));
  });
}

void copy_async(U32 dst, U64 src, U32 bytes, U32 src_bytes) {
  src_bytes = std::min(src_bytes, bytes);
  char *to = in_shared(dst, bytes, bytes), *from = src_bytes ? in_global(src, src_bytes, bytes) : to;
  memset(to, 0xff, bytes);
  const long long due = round_number + random_rounds();
  self().copies_due = std::max(self().copies_due, due);
  schedule(due, [=] { memset(to, 0, bytes), memcpy(to, from, src_bytes); });
}

// An arrival that lands outside a fiber cannot report an error, so it leaves a surplus for the next update to find.
void arrive_after_copies(U32 barrier) {
  schedule(std::max(self().copies_due, round_number + 1), [ready = &mbarrier_at(barrier)] {
    if (ready->pending > 0) update(*ready, 1, 0);
    else ready->mark = 0;
  });
}

void ldmatrix(bool transposed, U32& x, U32& y, U32& z, U32& w, U32 address) {
  struct Load { const U16* row; bool transposed; U32 words[4]; };
  Load own = {reinterpret_cast<U16*>(in_shared(address, 16, 16)), transposed};
  converge(~0u, &own, [](Warp& warp, U32 lanes) {
    if (lanes != ~0u) fail("ldmatrix in a warp with lanes that have exited");
    for (int i = 0; i < 32; i++)
      for (int matrix = 0, row = i / 4, col = i % 4 * 2; matrix < 4; matrix++) {
        Load& each = operands<Load>(warp, i);
        auto at = [&](int r, int c) { return U32(operands<Load>(warp, 8 * matrix + r).row[c]); };
        each.words[matrix] =
            each.transposed ? at(col, row) | at(col + 1, row) << 16 : at(row, col) | at(row, col + 1) << 16;
      }
  });
  x = own.words[0], y = own.words[1], z = own.words[2], w = own.words[3];
}

void mma(Format format, float& d0, float& d1, float& d2, float& d3, U32 a0, U32 a1, U32 a2, U32 a3, U32 b0, U32 b1,
         float c0, float c1, float c2, float c3) {
  struct Fragments { Format format; U32 a[4], b[2]; float acc[4]; };
  Fragments own = {format, {a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}};
  converge(~0u, &own, [](Warp& warp, U32 lanes) {
    if (lanes != ~0u) fail("mma in a warp with lanes that have exited");
    float a[16][16], b[16][8], product[16][8] = {};
    for (int i = 0; i < 32; i++) {
      const Fragments& each = operands<Fragments>(warp, i);
      auto value = [&](U16 bits) { return each.format == Format::bf16 ? from_bf16(bits) : from_f16(bits); };
      for (int half = 0, k = i % 4 * 2; half < 2; half++, k++) {
        for (int j = 0; j < 4; j++) a[i / 4 + j % 2 * 8][k + j / 2 * 8] = value(each.a[j] >> 16 * half);
        for (int j = 0; j < 2; j++) b[k + j * 8][i / 4] = value(each.b[j] >> 16 * half);
      }
    }
    for (int m = 0; m < 16; m++)
      for (int k = 0; k < 16; k++)
        for (int n = 0; n < 8; n++) product[m][n] += a[m][k] * b[k][n];
    for (int i = 0; i < 32; i++)
      for (int j = 0; j < 4; j++) operands<Fragments>(warp, i).acc[j] += product[i / 4 + j / 2 * 8][i % 4 * 2 + j % 2];
  });
  d0 = own.acc[0], d1 = own.acc[1], d2 = own.acc[2], d3 = own.acc[3];
}

// -fsanitize=alignment calls this.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void* address) { fail("a misaligned access, at %p", address); }

// Returns the errors, one to a line. `bounds` holds the first and the end address of each tensor, in order.
extern "C" __attribute__((visibility("default"))) const char* launch(
    const char* packed, int packed_bytes, U32 num_blocks, U32 threads, U32 shared, int seed, const U64* bounds,
    int count) {
  if (packed_bytes > ARGUMENT_BYTES || packed_bytes <= ARGUMENT_BYTES - 8)
    return "(0, 0)|the packed argument does not have the size of the kernel's|";
  std::vector<char> padded(packed, packed + packed_bytes);
  padded.resize(ARGUMENT_BYTES);
  argument = padded.data(), shared_bytes = shared, tensor_bounds.assign(bounds, bounds + count);
  block_size = {threads, 1, 1}, grid_size = {num_blocks, 1, 1};
  is_seeded = seed >= 0, is_deadlocked = false, round_number = 0, generator.seed(seed), events.clear(), report.clear();

  const size_t pitch = shared / 1024 * 1024 + 1024, warps_per_block = threads / 32;
  std::vector<char> memory((num_blocks + 1) * pitch, char(0xff));
  std::unique_ptr<char[]> stacks(new char[num_blocks * threads * STACK_BYTES]);
  std::vector<Block> blocks(num_blocks);
  std::vector<Warp> warps(num_blocks * warps_per_block);
  for (U32 i = 0; i < num_blocks; i++) blocks[i] = {i, threads, memory.data() + -U64(memory.data()) % 1024 + i * pitch};
  for (U32 i = 0; i < warps.size(); i++) {
    warps[i] = {&blocks[i / warps_per_block], U32(i % warps_per_block), ~0u, ~0u};
    for (int j = 0; j < 32; j++) {
      void** top = reinterpret_cast<void**>(&stacks[(32 * i + j + 1) * STACK_BYTES - 64]);
      top[-1] = nullptr, top[-2] = (void*)run_thread, warps[i].lanes[j].stack = top - 8;
    }
  }

  struct sigaction handler = {}, previous;
  handler.sa_flags = SA_SIGINFO | SA_NODEFER;
  handler.sa_sigaction = [](int, siginfo_t* info, void*) { fail("an illegal access, at %p", info->si_addr); };
  sigaction(SIGSEGV, &handler, &previous);
  run_grid(blocks, warps);
  sigaction(SIGSEGV, &previous, nullptr);
  return report.c_str();
}
}  // namespace emulator
