"""What the GPU's tests compare. Without a GPU, the torch executor on the CPU stands in for it."""

import torch

from support.workflow import ROOT

HAS_GPU = torch.cuda.is_available()
TESTED = {"device": "cuda" if HAS_GPU else "cpu", "executor": "torch"}
REFERENCE = {"device": "cpu", "executor": "onnxruntime"}
NCCL = f"{ROOT}/tests/parallel/own_backends.py:nccl_on_any_gpus"
