"""How programs that share an output find the one that finishes it. `runtime.tickets` holds the counters."""

import triton
import triton.language as tl


@triton.jit
def is_last_of(count, ticket_ptr):
    """True in one of `count` programs, which then sees what all have stored, if it loads past L1."""
    tl.debug_barrier()  # one thread takes the ticket, and so must release every thread's store
    is_last = tl.atomic_add(ticket_ptr, 1, sem="acq_rel") == count - 1
    tl.store(ticket_ptr, 0, is_last)
    return is_last
