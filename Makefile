PYTHON ?= python3
BIN := .venv/bin
DEV := .[hub,openvino,executorch,postgres,s3,dev]
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 10

.PHONY: demo test test-service test-engine test-yolo test-lowest lint

demo: .venv/.product
	$(BIN)/prunery demo --home .demo

# The service's tests often wait, and have deadlines. The engine's only compute, so they take the time left over.
test: .venv/.dev
	$(MAKE) --jobs --keep-going test-service test-engine

test-service: .venv/.dev
	$(PYTEST) tests/service

test-engine: .venv/.dev
	nice -n 5 env $(PYTEST) --ignore tests/service

test-yolo: .venv/yolo/.installed
	OMP_NUM_THREADS=1 .venv/yolo/bin/python -m pytest tests/yolo

test-lowest: .venv/lowest/.installed
	OMP_NUM_THREADS=1 .venv/lowest/bin/pytest tests/lowest_versions.py \
		$(addprefix tests/pruning/,test_int8_range.py test_openvino.py test_inductor.py)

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

# Ultralytics is AGPL, so it stays out of .venv. This environment sees .venv's packages, and takes OpenCV without a GUI.
.venv/yolo/.installed: Makefile | .venv/.dev
	$(BIN)/python -m venv --without-pip .venv/yolo
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo .venv/yolo/lib/python*/site-packages)/shared.pth"
	.venv/yolo/bin/python -m pip install --quiet --no-compile matplotlib opencv-python-headless polars
	.venv/yolo/bin/python -m pip install --quiet --no-compile --no-deps ultralytics==8.4.190
	touch $@

# The lowest version of each dependency that pyproject.toml allows.
.venv/lowest/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --quiet --python .venv/lowest --resolution lowest-direct -e ".[hub,openvino,postgres,s3]"
	$(BIN)/uv pip install --quiet --python .venv/lowest pytest pytest-timeout
	touch $@
