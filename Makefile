PYTHON ?= python3
BIN := .venv/bin
OUT ?= runs/demo

.PHONY: install demo lint test test-all

install: .venv/installed

# The task files are copied into lm-eval's folder at install time, so a change to them reinstalls.
.venv/installed: pyproject.toml constraints.txt $(wildcard lm_eval_tasks/tasks/*/*.yaml)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/farl demo --out $(OUT)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One thread each, since the tests' models are too small to gain from more.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"
	$(BIN)/pytest --gpu tests/test_gpu.py

test-all: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal
	$(BIN)/pytest --gpu
