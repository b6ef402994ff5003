"""The executor, the training loop, checkpoints and logging."""

import os

# After an optimizer step, OpenMP's idle threads would spin for milliseconds on the cores that ONNX Runtime needs next.
# OpenMP reads this when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
