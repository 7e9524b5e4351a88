PYTHON ?= python3
BIN := .venv/bin
# Two processes with a thread each are faster than one with two: most tests wait on Python.
PYTEST = OMP_NUM_THREADS=1 $(1)/python -m pytest -q -n 2 --dist loadfile
QUICK := not slow and not vendor and not simulated and not triton
# The tests use its samplers, and none of the training tools that it requires.
K_DIFFUSION := --no-deps k-diffusion==0.1.1.post1

# diffusers imports torchao if it is installed, which takes seconds in every process. So it goes to a folder of its own.
TORCHAO := --no-deps --upgrade --target .venv/aside torchao==0.18.0

.PHONY: run test test-slow test-simulated test-triton lint demo-model

run: .venv/.runnable
	$(BIN)/python scripts/txt2img.py --use_graph --from-file docs/demo-prompts.txt --n_iter 1 --n_samples 8

test: lint
	$(call PYTEST,$(BIN)) -m "$(QUICK)"

test-slow: .venv/.installed
	$(call PYTEST,$(BIN)) -m "slow and not vendor"

test-simulated: .venv/.installed
	$(call PYTEST,$(BIN)) --dist load -m simulated

test-triton: .venv/.installed
	$(call PYTEST,$(BIN)) --dist load -m triton

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo-model: .venv/.installed
	$(BIN)/python -m training

.venv/.runnable: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed: .venv/.runnable
	$(BIN)/python -m pip install -e ".[dev,train,serve,ray]"
	$(BIN)/python -m pip install $(K_DIFFUSION)
	$(BIN)/python -m pip install $(TORCHAO)
	touch $@

include vendors.mk
