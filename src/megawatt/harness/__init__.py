"""check, bench and demo, driven by the specs of the ops and by whole-model workloads."""
