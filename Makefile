PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PACKAGES = $$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')
# Most tests wait for SLURM or for processes, so more workers than cores pay off.
WORKERS ?= 4
# Runs a command with stand-in GPUs: see docs/development.md.
STANDIN := $(BIN)/python -m tests.standin

.PHONY: venv demo test test-long newer-slurm test-newer-slurm test-hosts test-browser quick lint chaos plain-loop any-loop conformance bench test-gpu

venv: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt tests/support/quick_imports.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --no-compile --editable '.[dev]'
	cp tests/support/quick_imports.py $(PACKAGES)
	echo 'import os; "QUICK_IMPORTS" in os.environ and __import__("quick_imports")' >$(PACKAGES)/quick_imports.pth
	# On all cores, unlike pip. Some packages hold files for another Python, which fail.
	-$(BIN)/python -m compileall -qq -j0 $(PACKAGES)
	# Kept apart, since torchvision's wheel does not import beside a CPU build of torch: see tests/support/vision.py.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target $(VENV)/vision timm torchvision
	touch $@

demo: venv
	$(BIN)/python -m launcher submit --local

test: venv
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal -m 'not gpu and not long and not hosts and not browser'
	$(STANDIN) pytest --numprocesses $(WORKERS) --dist worksteal -m 'gpu and not long and not hosts'

test-long: venv
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal -m 'long and not gpu'
	$(STANDIN) pytest --numprocesses $(WORKERS) --dist worksteal -m 'gpu and long'

newer-slurm: build/slurm-trixie/plugins

build/slurm-trixie/plugins:
	slurm/unpack trixie build/slurm-trixie

test-newer-slurm: venv newer-slurm
	PATH="$$PWD/build/slurm-trixie/bin:$$PATH" $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal -m newer_slurm

test-hosts: venv
	slurm/testhosts $(BIN)/pytest -m hosts

# It needs `chromium` on the PATH. The packages are kept apart, since viser asks for an older rich than ours.
test-browser: venv
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target $(VENV)/browser viser imageio trimesh websockets playwright greenlet
	PYTHONPATH=$(abspath $(VENV)/browser) $(BIN)/pytest -m browser

quick: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow and not long and not slurm and not gpu and not browser'

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror tests/standin/csrc/*
	$(BIN)/mypy
	$(BIN)/lint-imports

# It takes hours. `make chaos-lightning`, say, runs one way in alone.
chaos: $(addprefix chaos-,job loop lightning trainer script sharded_stream own_step job_on_gpus loop_on_gpus)

FAULTS = 200
chaos-sharded_stream chaos-own_step: FAULTS = 18
chaos-%_on_gpus: FAULTS = 50
chaos-%: venv
	CHAOS_FAULTS=$(FAULTS) $(if $(findstring gpus,$*),$(STANDIN) pytest,$(BIN)/pytest) --capture=no 'tests/chaos/test_chaos.py::test_chaos[$*]'

plain-loop: venv
	PLAIN_LOOP_CASES=200 $(BIN)/pytest --numprocesses 2 tests/plain_loop

any-loop: venv
	LOOPS=200 $(BIN)/pytest --numprocesses 2 tests/session/test_any_loop.py
	FRAMEWORK_SEEDS=200 $(BIN)/pytest --numprocesses 2 tests/integrations/test_exact.py

conformance: venv
	$(BIN)/python conformance/run.py

# DEVICE=cuda measures the model and the loops on a GPU.
DEVICE ?= cpu
bench: venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.strajnet_step --device $(DEVICE)
	$(if $(filter cuda,$(DEVICE)),$(BIN)/python -m benchmarks.gpu)
	set -e; for name in occupancy_data occupancy_scaling loop language_model sharding sharded_save recovery restart status scale long_runs pruning goodput usage snapshot resume_data; do $(BIN)/python -m benchmarks.$$name; done

# With no .venv it uses the Python on the PATH, since a GPU machine often has its own build of torch.
test-gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m pytest -m gpu
