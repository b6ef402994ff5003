"""The two executors, which run a compiled graph behind one protocol."""

import os

# After an optimizer step, OpenMP's idle threads would spin for milliseconds on the cores that ONNX Runtime needs next.
# OpenMP reads this when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
