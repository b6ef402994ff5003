VENV := .venv
BIN := $(VENV)/bin
PYTHON := $(BIN)/python
INSTALLED := $(VENV)/installed
# The interpreters to try for a new environment. Name another with `make demo PYTHONS=/path/to/python3.12`.
PYTHONS := python3 python3.12 python3.11
IS_SUPPORTED := import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))
WORKFLOW := Snakefile rules
# Stock onnxruntime installs the same module as the compiler does, so the tests get it in a folder of its own.
STOCK_RUNTIME := $(VENV)/stock-onnxruntime
# The GPU targets install nothing. They use .venv if it exists, or any Python that has a CUDA build of torch.
CUDA_PYTHON ?= $(if $(wildcard $(INSTALLED)),$(PYTHON),python3)
# One more worker than two cores, since the tests of clusters and signals mostly wait.
PYTEST := CUDA_VISIBLE_DEVICES= $(PYTHON) -m pytest -n 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-gpu bench-gpu bench-gpu-updates bench-gpu-sweeps bench-gpu-embeddings count-gpu pack-gpu test-installed soak lint reference coverage bench bench-memory bench-chat bench-embeddings bench-experts bench-parallel bench-workflow bench-search bench-planner bench-data install

demo: $(INSTALLED)
	$(BIN)/snakemake --cores all --rerun-incomplete
	@echo "Open $(CURDIR)/results/report.html"

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-all: $(INSTALLED) $(STOCK_RUNTIME)
	ORTSWEEP_STOCK_RUNTIME="$(abspath $(STOCK_RUNTIME))" $(PYTEST)

test-gpu:
	$(CUDA_PYTHON) tests/gpu/suite.py build/gpu-results.md

test-installed: $(INSTALLED)
	tests/installed.sh $(PYTHON)

soak: $(INSTALLED)
	$(PYTHON) benchmarks/soak.py
	$(PYTHON) benchmarks/soak_sweep.py
	PYTHONPATH=tests $(PYTHON) -m support.histories

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/snakefmt --check $(WORKFLOW)
	$(BIN)/snakemake --lint

reference: $(INSTALLED)
	$(PYTHON) -m ortsweep.config.reference config
	PYTHONPATH=tests $(PYTHON) -m support.operator_cases docs/operators.md

coverage: $(INSTALLED)
	PYTHONPATH=tests $(PYTHON) -m support.coverage --page docs/architectures.md
	PYTHONPATH=tests $(PYTHON) -m support.coverage --fused traced

bench: $(INSTALLED)
	$(PYTHON) benchmarks/training.py

bench-memory: $(INSTALLED)
	$(PYTHON) benchmarks/real_sizes.py
	$(PYTHON) benchmarks/starting.py
	$(PYTHON) benchmarks/large_llamas.py

bench-chat: $(INSTALLED)
	$(PYTHON) benchmarks/chat.py

bench-embeddings: $(INSTALLED)
	$(PYTHON) benchmarks/embeddings.py

bench-experts: $(INSTALLED)
	$(PYTHON) benchmarks/experts.py

bench-gpu: bench-gpu-updates bench-gpu-sweeps bench-gpu-embeddings

bench-gpu-updates:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(CUDA_PYTHON) benchmarks/gpu.py $(OPTIONS)

bench-gpu-sweeps:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(CUDA_PYTHON) benchmarks/sweeps.py --device cuda $(OPTIONS)

bench-gpu-embeddings:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(CUDA_PYTHON) benchmarks/embeddings.py --device cuda $(OPTIONS)

pack-gpu: $(INSTALLED)
	$(PYTHON) benchmarks/gpu_bundle.py $(OPTIONS)

count-gpu: $(INSTALLED)
	PYTHONPATH=tests $(PYTHON) benchmarks/counting.py $(OPTIONS)

bench-parallel: $(INSTALLED)
	$(PYTHON) benchmarks/parallel.py speed memory compression

bench-workflow: $(INSTALLED)
	$(PYTHON) benchmarks/sweeps.py
	$(PYTHON) benchmarks/workflow.py
	$(PYTHON) benchmarks/unchanged.py

bench-search: $(INSTALLED)
	$(PYTHON) benchmarks/search.py

bench-planner: $(INSTALLED)
	$(PYTHON) benchmarks/planner.py
	$(PYTHON) benchmarks/planner.py --megabits 400

bench-data: $(INSTALLED)
	$(PYTHON) benchmarks/data.py convert
	$(PYTHON) benchmarks/data.py read --megabytes 1200

install: $(INSTALLED)

$(INSTALLED): pyproject.toml envs/constraints.txt | $(PYTHON)
	$(PYTHON) -m pip install --quiet --constraint envs/constraints.txt --editable '.[dev]'
	@touch $@

$(STOCK_RUNTIME): envs/constraints.txt | $(INSTALLED)
	rm -rf $@ $@.partial
	$(PYTHON) -m pip install --quiet --constraint envs/constraints.txt --no-deps --target $@.partial onnxruntime
	mv $@.partial $@

$(PYTHON):
	@[ "$$(uname -sm)" = "Linux x86_64" ] || { \
		echo "ortsweep needs Linux on x86-64, and this is $$(uname -sm). See docs/environments.md." >&2; exit 1; }
	@for python in $(PYTHONS); do \
		if $$python -c '$(IS_SUPPORTED)' 2>/dev/null; then \
			echo "Creating $(VENV) with $$python"; \
			$$python -m venv $(VENV) || { rm -f $@; exit 1; }; \
			exit; \
		fi; \
	done; \
	echo "ortsweep needs Python 3.11 or 3.12: Snakemake starts at 3.11, and onnxruntime-training ends at 3.12." >&2; \
	echo "None of these is one: $(PYTHONS). Install one, and name it: make $(MAKECMDGOALS) PYTHONS=python3.12" >&2; \
	exit 1

include optim.mk
