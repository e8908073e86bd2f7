# `make demo`, `make test`, `make soak` and `make bench` each set up all that they need.

PYTHON ?= python3
TORCH ?= torch
OLDEST_TORCH := torch==2.11.*
LLVM := 19

# Outside the checkout, because torch is several GB and every clone can share it.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/stepwatch-dev
VENV ?= $(CACHE)/$(if $(filter torch,$(TORCH)),newest,oldest)
BUILD := build/$(notdir $(VENV))
BIN := $(VENV)/bin
# The S3-compatible server that the tests start.
OBJECT_STORE := $(CACHE)/seaweedfs
export PATH := $(BIN):$(PATH)

CPP_FILES = $(shell find csrc tests benchmarks -name '*.c' -o -name '*.cc' -o -name '*.h')
PYTHON_FOLDERS := python tests benchmarks examples scripts

.PHONY: demo test check soak bench lint format install environment gpu-packages

demo: install
	python examples/demo.py

# The linters run on whatever time the tests leave idle.
test: install
	chrt --idle 0 $(MAKE) -o install lint > $(BUILD)/lint.log 2>&1 & lint=$$!; \
	  $(MAKE) -o install check; checked=$$?; \
	  wait $$lint; linted=$$?; cat $(BUILD)/lint.log; test $$checked$$linted = 00

check: install
	$(BUILD)/stepwatch_tests --gtest_brief=1
	pytest -n 2 --dist loadgroup

soak: install
	pytest -n 2 -m soak
	$(MAKE) bench
	$(MAKE) check TORCH='$(OLDEST_TORCH)'

bench: install
	cmake --build $(BUILD) --target stepwatch_benchmarks stepwatch_simulated_nodes
	$(BUILD)/stepwatch_benchmarks
	python benchmarks/overhead.py
	python benchmarks/hot_path.py
	python benchmarks/latency.py
	python benchmarks/checkpoints.py
	python benchmarks/detection.py
	python benchmarks/costs.py
	python benchmarks/many_nodes.py $(BUILD)
	python benchmarks/recovery.py

lint: install
	scripts/system-packages clang-format-$(LLVM) clang-tidy-$(LLVM)
	clang-format-$(LLVM) --dry-run --Werror $(CPP_FILES)
	ruff format --check $(PYTHON_FOLDERS)
	ruff check $(PYTHON_FOLDERS)
	mypy
	python scripts/tidy.py clang-tidy-$(LLVM) $(BUILD)

format:
	clang-format-$(LLVM) -i $(CPP_FILES)
	ruff format $(PYTHON_FOLDERS)

install: environment
	pip install --quiet --no-build-isolation . -Cbuild-dir=$(BUILD) \
	  -Ccmake.define.STEPWATCH_TESTS=ON
	stepwatch setup

environment:
	scripts/system-packages g++ git python3-dev python3-venv libabsl-dev libxxhash-dev \
	  libgtest-dev libgmock-dev libbenchmark-dev strace
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt
	scripts/object-store $(OBJECT_STORE) $(BIN)

gpu-packages: environment
	scripts/gpu-packages
