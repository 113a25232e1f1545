// Every wait is bounded. A thread that gives up tells the host, and runs on through the rest with what it has.
#pragma once

#include "model.cuh"

enum Fault { STALLED = 1, BAD_TOKEN = 2 };

struct Patience {
  volatile int* fault;
  bool spent = false, stuck = false;

  // In tries and not in time, which would run on while another process has the card. MOST_TRIES take seconds.
  DEVICE bool allows(int tries) {
    if (!spent && tries % 1024 == 0 && (*fault == STALLED || tries >= MOST_TRIES)) spent = true, *fault = STALLED;
    return !spent;
  }

  // For the ring, which depends on no other block. It keeps turning after a fault, so that no copy is left in flight,
  // and is given up on only after a minute, long after the mail would have been.
  DEVICE void wait(Barrier barrier, int phase) {
    if (barrier.has_passed(phase)) return;
    for (const long long start = clock64(); !stuck && !barrier.has_passed(phase);)
      if (clock64() - start > 1ll << 37) stuck = true, *fault = STALLED;
  }
};
