// Gated DeltaNet for consecutive tokens of one row. A block owns one key head through all of them. A value head's state
// stays in registers from token to token, and is stored after each, so that the row can be rolled back to any.
#pragma once

#include "stages/delta_rule.cuh"

using DraftDeltaRuleConfig = DeltaRuleConfig;

template <DeltaRuleConfig C>
struct DraftDeltaRule : DeltaRule<C> {
  using Base = DeltaRule<C>;

  DEVICE void compute(Consumer& consumer) const {
    this->for_each_task(consumer, [&](const typename Base::Task& first) {
      auto& smem = consumer.scratch<typename Base::Scratch>();
      auto head = this->load_head(consumer, first, 0);
      this->convolve(consumer, first, smem);
      head.gates.start();
      sync_consumers();
#pragma unroll 1
      for (int in_group = 0;;) {
#pragma unroll 1
        for (int column = 0; column < consumer.args.columns; column++) {
          auto next = this->gates_of(consumer, min(column + 1, consumer.args.columns - 1), head.head);
          next.start();
          this->step(consumer, this->task_of(consumer, column, first.key_head), smem, head, in_group);
          head.gates = next;
          sync_consumers();  // the next token, head or stage overwrites the partial sums
        }
        if (++in_group == C.group) break;
        head = this->load_head(consumer, first, in_group), head.gates.start();
      }
    });
  }
};
