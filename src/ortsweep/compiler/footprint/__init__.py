"""Measures the memory of the compiled graphs from their shapes. `ortsweep.memory` predicts a trial's from that."""
