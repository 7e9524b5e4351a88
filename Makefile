PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow lint demo-model

run: .venv/.installed
	$(BIN)/python scripts/txt2img.py --use_graph --from-file docs/demo-prompts.txt --n_iter 1 --n_samples 8

test: lint
	$(BIN)/pytest -q -m "not slow and not vendor"

test-slow: .venv/.installed
	$(BIN)/pytest -q -m "slow and not vendor"

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo-model: .venv/.installed
	$(BIN)/python -m training

.venv/.installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev,train,serve,ray]"
	touch $@

include vendors.mk
