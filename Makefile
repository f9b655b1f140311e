# `make demo` and `make test` set up everything in .venv. To use an environment that already has
# the dependencies, with no network, pass its interpreter: `make test PYTHON=python3`.

VENV := .venv
SERVERS := build/servers
TITAN := build/torchtitan
LLAMA_CPP := build/llama.cpp
TORCH ?= torch
BUILD_CORE = cmake -S . -B build/core >/dev/null && cmake --build build/core -j 4 && cmake --install build/core --prefix .

.PHONY: demo test test-all test-servers test-torchtitan lint docs benchmark gpu core

ifndef PYTHON
PYTHON := $(VENV)/bin/python
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
DEMO_SETUP := $(VENV)/demo-ready
DEV_SETUP := $(VENV)/dev-ready
ALL_SETUP := $(VENV)/all-ready
endif

demo: $(DEMO_SETUP) core
	$(PYTHON) -m mxtensor generate HuggingFaceTB/SmolLM2-135M-Instruct --format nvfp4 \
		--prompt "What is the capital of France?"

test: $(DEV_SETUP) core
	$(PYTHON) -m pytest -q $(shell $(PYTHON) -c "import xdist; print('-n auto --maxprocesses 8')" 2>/dev/null) $(TESTS)

test-all: TESTS += -m ""
test-all: $(ALL_SETUP) test

test-servers: $(DEV_SETUP) core $(SERVERS)/ready $(LLAMA_CPP)/runner
	MXTENSOR_SERVERS=$(SERVERS) MXTENSOR_LLAMA_CPP=$(LLAMA_CPP) $(PYTHON) -m pytest -q -m "" tests/servers $(TESTS)

test-torchtitan: core $(TITAN)/ready
	$(TITAN)/bin/python -m pytest -q -m "" tests/training/test_torchtitan.py $(TESTS)

lint: $(DEV_SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

docs: $(DEV_SETUP)
	$(PYTHON) -m scripts.api_reference

benchmark: $(DEV_SETUP) core
	$(PYTHON) -m benchmarks.cpu

gpu: $(DEV_SETUP)
	$(PYTHON) -m benchmarks.gpu $(OPTIONS)

# The checkout runs from a core built beside its sources, which is rebuilt when they change.
core: | $(DEMO_SETUP)
	@$(BUILD_CORE)

$(VENV)/demo-ready: pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q "$(TORCH)" cmake
	$(PYTHON) -m pip install -q -e ".[transformers]" --config-settings=wheel.cmake=false
	touch $@

$(VENV)/dev-ready: $(VENV)/demo-ready
	$(PYTHON) -m pip install -q -e ".[dev]" --config-settings=wheel.cmake=false
	touch $@

# timm brings torchvision. One that was built for another torch fails to import, and takes transformers with it.
$(VENV)/all-ready: $(VENV)/dev-ready
	$(PYTHON) -m pip install -q -e ".[test-all]" "$(TORCH)" --config-settings=wheel.cmake=false
	$(PYTHON) -c "import torchvision" 2>/dev/null || { \
		echo "torchvision does not work with this torch, so the tests of timm will be skipped"; \
		$(PYTHON) -m pip uninstall -q -y timm torchvision; }
	touch $@

# vLLM pins other versions of transformers and compressed-tensors than we test with.
$(SERVERS)/ready: tests/servers/install.py | $(DEV_SETUP)
	$(PYTHON) -m venv $(SERVERS)
	$(SERVERS)/bin/python $<
	touch $@

# torchtitan needs a newer torch than the other tests may have, and does not say so.
$(TITAN)/ready: pyproject.toml
	python3 -m venv $(TITAN)
	$(TITAN)/bin/python -m pip install -q uv
	$(TITAN)/bin/python -m uv pip install -q -r pyproject.toml --extra torchtitan torch==2.15.0 gfloat hypothesis ml_dtypes pytest
	touch $@

$(LLAMA_CPP)/runner: tests/servers/llama_cpp/install.py tests/servers/llama_cpp/runner.cpp | $(DEV_SETUP)
	$(PYTHON) $< $(LLAMA_CPP)
