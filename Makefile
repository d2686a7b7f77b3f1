PYTHON ?= python3
BIN := .venv/bin
DEV := .[hub,openvino,postgres,s3,dev]
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 10

.PHONY: demo test test-service test-engine lint

demo: .venv/.product
	$(BIN)/prunery demo --home .demo

# The service's tests often wait, and have deadlines. The engine's only compute, so they take the time left over.
test: .venv/.dev
	$(MAKE) --jobs --keep-going test-service test-engine

test-service: .venv/.dev
	$(PYTEST) tests/service

test-engine: .venv/.dev
	nice -n 5 env $(PYTEST) --ignore tests/service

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

# Quicker for a first install: pip chooses the wheels, by this machine's configuration, and uv unpacks them on all cores.
.venv/.unpacked: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/pip download --quiet --dest .venv/wheels "$(DEV)"
	$(BIN)/uv pip install --quiet --offline --no-cache --no-deps --python $(BIN)/python .venv/wheels/*.whl
	rm -r .venv/wheels
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e "$(DEV)"
	touch $@ .venv/.product
