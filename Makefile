# `make run`, `make test` and `make bench` do their own set-up. They need Python 3.11+ and make 3.81.

VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# A sandbox sees our source read-only, so it cannot cache the bytecode itself.
COMPILE = $(BIN)/python -m compileall -q relay agent_client supervisor

# System programs, as PROGRAM or PROGRAM:DEBIAN_PACKAGE.
RUN_PROGRAMS = bwrap:bubblewrap
TEST_PROGRAMS = $(RUN_PROGRAMS) curl git npm rg:ripgrep ps:procps tinyproxy:tinyproxy-bin redis-server \
	pg_ctlcluster:postgresql haproxy podman runc docker-compose chromium
BENCH_PROGRAMS = g++ nats-server

# Most tests wait for other processes, so there are more workers than a small machine has cores.
WORKERS ?= 4

# Hundreds of Pythons start. Without cached bytecode, each would compile our source again.
unexport PYTHONDONTWRITEBYTECODE

# Debian puts haproxy and nats-server in /usr/sbin, which only root has on PATH.
export PATH := $(PATH):/usr/sbin

.PHONY: run test test-programs bench lint constraints

# `pip install .` replaces our editable install with a copy, which later edits would never reach.
ifneq ($(wildcard $(VENV)/lib/*/site-packages/sandbank_relay/__init__.py),)
.PHONY: $(VENV)/installed-run $(VENV)/installed-bench $(VENV)/installed-dev
endif

# Reports the most complex functions of the standard library, or with FOLDER=path of that folder.
run: $(VENV)/installed-run
	@case $$FOLDER in "" | /*) ;; "~/"*) FOLDER=$$HOME/$${FOLDER#*/} ;; *) FOLDER=$$(pwd -P)/$$FOLDER ;; esac; \
	exec $(BIN)/sandbank run examples/complexity/team.toml

# ARGS goes to pytest. A test that lacks a program is listed with the command that installs it.
test: $(VENV)/installed-dev test-programs
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal --no-fold-skipped $(ARGS)

test-programs: | $(BIN)/pip
	@sh scripts/install-programs.sh $(TEST_PROGRAMS)
	@$(BIN)/python -c 'import ensurepip' 2>/dev/null || sh scripts/install-programs.sh python3-venv
	@sh scripts/install-redis-variants.sh $(abspath $(VENV))/servers
	@sh scripts/install-agents.sh $(VENV)/agents gemini $(if $(findstring --slow,$(ARGS)),codex opencode)

# Compares the relay with NATS JetStream, on Linux. ARGS goes to benchmarks/compare.py.
bench: export PATH := $(abspath $(BIN)):$(PATH)
bench: $(VENV)/installed-bench
	@sh scripts/install-programs.sh $(BENCH_PROGRAMS)
	$(BIN)/python benchmarks/compare.py $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Pins what is installed. To upgrade: empty constraints.txt, remove .venv, and run this.
# Use Debian 12's Python 3.11.2 for that, because some packages refuse early releases of 3.11.
constraints: $(VENV)/installed-dev
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip --exclude setuptools --exclude uv \
		--disable-pip-version-check > constraints.txt

$(BIN)/pip:
	@sh scripts/create-venv.sh $(VENV)

$(VENV)/installed-run: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	@$(COMPILE)
	@sh scripts/install-programs.sh $(RUN_PROGRAMS)
	@touch $@

$(VENV)/installed-bench: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e ".[bench]"
	@$(COMPILE)
	@touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile -e ".[dev]"
	@$(COMPILE)
	@# As pip would, but on every core. Like pip, it passes over files that do not compile.
	@$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
	@touch $@
