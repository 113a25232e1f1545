"""Lets the trace of a step take a draft, by running each recurrence over the draft's columns in sequence."""

from megawatt.engines.decode.views import StepView
from megawatt.patch.integrations.transformers.decoding.adapter import STATE
from megawatt.patch.integrations.transformers.recurrent.functions import STEP
from megawatt.runtime.ir import Program, Value


def chain_states(program: Program, view: Value) -> bool:
    """Rewrites the program in place, and returns True, if it does nothing with a state but to update it once."""
    states = [node for node in program.nodes if node.kind == STATE]
    stores = [node for node in program.nodes if node.target is StepView.store_state]
    updates = [[reader for reader in state.readers if reader not in stores] for state in states]
    is_updated_once = all(len(each) == 1 and each[0].kind == STEP for each in updates)
    if not is_updated_once or any(store.args[2] not in states for store in stores):
        return False
    varying = program.downstream(program.inputs)
    if any(x.shape[:1] != each.args[0].shape[:1] for (each,) in updates for x in each.reads if x in varying):
        return False
    for (update,) in updates:
        has_columns = tuple(isinstance(x, Value) and x in varying for x in update.args[1:])
        update.target, update.args = StepView.recur, (view, update.target, has_columns, *update.args)
    return True
