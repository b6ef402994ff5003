# Targets for the optimizer package. The Makefile includes this file.

# The CUDA targets use a Python that already has a CUDA build of torch, and install nothing.
CUDA_PYTHON ?= python3
TORCH_CUDA_ARCH_LIST_TO_BUILD := $(or $(TORCH_CUDA_ARCH_LIST),8.0;9.0)
# timm's requirements include torchvision, which the benchmark does not need, so it gets a folder of its own.
TIMM_VERSION := 1.0.32
TIMM_DIR := build/timm-$(TIMM_VERSION)

.PHONY: benchmark-optimizer build-cuda test-gpu

benchmark-optimizer: $(INSTALLED) | $(TIMM_DIR)
	PYTHONPATH=$(TIMM_DIR) $(PYTHON) benchmarks/optimizer.py

$(TIMM_DIR): | $(INSTALLED)
	$(PYTHON) -m pip install --quiet --no-deps --target $@ timm==$(TIMM_VERSION)

# Needs nvcc, but no GPU.
build-cuda:
	PYTHONPATH=src TORCH_CUDA_ARCH_LIST='$(TORCH_CUDA_ARCH_LIST_TO_BUILD)' $(CUDA_PYTHON) -m ortsweep.optim cuda

test-gpu:
	@$(CUDA_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA device.")'
	PYTHONPATH=src $(CUDA_PYTHON) -m ortsweep.optim cuda
	$(CUDA_PYTHON) -m pytest --confcutdir tests/optim tests/optim --ignore tests/optim/test_build.py
	PYTHONPATH=src $(CUDA_PYTHON) benchmarks/optimizer.py --device cuda
	@if $(CUDA_PYTHON) -c 'import onnxruntime as o; assert "CUDAExecutionProvider" in o.get_available_providers()' 2>/dev/null; \
	then $(MAKE) install && ORTSWEEP_COMPILER_PYTHON="$(abspath $(PYTHON))" $(CUDA_PYTHON) -m pytest tests/gpu; \
	else echo "Training on CUDA was not tested: $(CUDA_PYTHON) has no onnxruntime-gpu."; fi
