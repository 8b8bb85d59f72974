PYTHON ?= python3
DEVICE ?= auto
SIZE ?= small
SEED ?= 0

BIN := .venv/bin
READY := .venv/.installed
BATCH := $(BIN)/python -m sparsewise.course.batch

# Values reach commands through the environment, unexpanded, so spaces, quotes and $ stay text.
unexport DEVICE SIZE SEED ONLY DATA COLUMNS LINES
export COURSE_DEVICE := $(value DEVICE)
export COURSE_SIZE := $(value SIZE)
export COURSE_SEED := $(value SEED)
export COURSE_ONLY := $(value ONLY)
export COURSE_DATA := $(value DATA)
# A terminal may export its size under these two names, so only the command line counts.
export COURSE_COLUMNS := $(if $(filter command,$(origin COLUMNS)),$(value COLUMNS))
export COURSE_LINES := $(if $(filter command,$(origin LINES)),$(value LINES))
export COURSE_CALLED_FROM := $(value PWD)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help setup lab run refresh bench site test lint test-code test-nbval test-papermill

help:
	@echo "make lab      open the course in JupyterLab"
	@echo "make run      execute it into out/  [DEVICE=cuda] [SIZE=full] [SEED=1] [ONLY=05] [DATA=path]"
	@echo "              for a graph that needs them: [COLUMNS=user,item,-] [LINES=2-500]"
	@echo "make test     lint, types, pytest, chapters 02 to 07 under nbval and the others under papermill"
	@echo "make bench    speed and memory against the peers  [DEVICE=cuda]"
	@echo "make site     build the chapters and docs into site/, with working sliders  [ONLY=05]"
	@echo "make refresh  rerun the chapters and save their outputs  [ONLY=05]"
	@echo "make setup    only build .venv, which the others do on first use"

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@test -x $(BIN)/python || $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
	sys.exit("The course needs Python 3.11 or newer. Name one, as in: make setup PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e ".[course,dev,bench]"
	@touch $@

lab: $(READY)
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks/00_start_here.ipynb --ServerApp.root_dir=. --allow-root

run: $(READY)
	@$(BATCH) --device="$$COURSE_DEVICE" --size="$$COURSE_SIZE" --seed="$$COURSE_SEED" \
		--only="$$COURSE_ONLY" --data="$$COURSE_DATA" --columns="$$COURSE_COLUMNS" --lines="$$COURSE_LINES" \
		--called-from="$$COURSE_CALLED_FROM"

refresh: $(READY)
	@$(BATCH) --refresh --only="$$COURSE_ONLY" --out=out/refresh

bench: $(READY)
	@$(BIN)/python -m benchmarks --device="$$(test "$$COURSE_DEVICE" = auto && echo cpu || echo "$$COURSE_DEVICE")"

site: $(READY)
	@$(BIN)/python -m sparsewise.course.frames --only="$$COURSE_ONLY"
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site . build/site/html
	rm -rf site && mv build/site/html site
	@echo "Open site/index.html"

# A process a core, each on one thread. A file's tests stay together, since they share fixtures.
JOBS ?= $(shell getconf _NPROCESSORS_ONLN | awk '{print ($$1 < 4 ? $$1 : 4)}')
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=loadfile --no-loadscope-reorder
NBVAL := --nbval-lax --nbval-current-env --nbval-cell-timeout=300
CHAPTERS = notebooks

# One queue for all, so that no core waits. Papermill takes the chapters that nbval does not.
test: lint
	$(PYTEST) $(NBVAL) -o python_files="test_*.py run_chapters.py" tests notebooks/0[2-7]_*.ipynb helpers

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test-code: $(READY)
	$(PYTEST)

test-nbval: $(READY)
	$(PYTEST) $(NBVAL) $(CHAPTERS)

test-papermill: $(READY)
	$(PYTEST) --dist=load --maxschedchunk=1 tests/course/run_chapters.py
