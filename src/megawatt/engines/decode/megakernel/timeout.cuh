// Every wait has a timeout. A thread that times out tells the host, and runs to the end with whatever data it has.
#pragma once

#include "arguments.cuh"

// engine.py's `_FAULTS` has the same codes.
enum Fault { TIMED_OUT = 1, BAD_TOKEN = 2 };

struct WaitTimeout {
  volatile int* fault;
  bool poll_expired = false, barrier_expired = false;

  // Counts polls and not time, which would run on while another process has the GPU. MAX_POLLS take seconds.
  DEVICE bool keep_polling(int polls) {
    if (!poll_expired && polls % 1024 == 0 && (*fault == TIMED_OUT || polls >= MAX_POLLS)) expire(poll_expired);
    return !poll_expired;
  }

  // Waits for a barrier of the load pipeline, which depends on no other block. The pipeline keeps running after a
  // fault, so that no copy is left in flight, and times out only after a minute, long after polling would have.
  DEVICE void wait(Barrier barrier, int phase) {
    if (barrier.try_wait(phase)) return;
    for (const long long start = clock64(); !barrier_expired && !barrier.try_wait(phase);)
      if (clock64() - start > 1ll << 37) expire(barrier_expired);
  }

 private:
  // Within a comma expression the store would be read back, and ptxas would have the usual path wait for that load.
  DEVICE void expire(bool& flag) {
    flag = true;
    *fault = TIMED_OUT;
  }
};
