# Targets for the optimizer package. The Makefile includes this file.

TORCH_CUDA_ARCH_LIST_TO_BUILD := $(or $(TORCH_CUDA_ARCH_LIST),8.0;9.0)
# timm's requirements include torchvision, which the benchmark does not need, so it gets a folder of its own.
TIMM_VERSION := 1.0.32
TIMM_DIR := build/timm-$(TIMM_VERSION)

.PHONY: benchmark-optimizer build-cuda

benchmark-optimizer: $(INSTALLED) | $(TIMM_DIR)
	PYTHONPATH=$(TIMM_DIR) $(PYTHON) benchmarks/optimizer.py

$(TIMM_DIR): | $(INSTALLED)
	$(PYTHON) -m pip install --quiet --no-deps --target $@ timm==$(TIMM_VERSION)

# Needs nvcc, but no GPU.
build-cuda:
	PYTHONPATH=src TORCH_CUDA_ARCH_LIST='$(TORCH_CUDA_ARCH_LIST_TO_BUILD)' $(CUDA_PYTHON) -m ortsweep.optim cuda
