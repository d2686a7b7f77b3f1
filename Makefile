PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.product
	$(BIN)/prunery demo --home .demo

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[hub,openvino,postgres,s3,dev]"
	touch $@ .venv/.product
