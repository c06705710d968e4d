# The first interpreter on PATH that is new enough. Override with `make PYTHON=...`.
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
# Most tests wait for a server or a process, so more workers than cores is quicker.
WORKERS ?= 4
FAULTS ?= 500
SEED ?= 1
BIN := .venv/bin
# Tests start the command hundreds of times, and it would be compiled anew for each.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test floors lint schema torture bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "bgops needs Python 3.11 or later; name one with PYTHON=..." >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[demo,web,dev]'
	@touch $@

demo: setup
	$(BIN)/bgops demo

test: setup
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

floors: setup
	$(BIN)/pytest tests/floors/smoke.py $(ARGS)

torture: setup
	$(BIN)/python -m tests.torture --faults $(FAULTS) --seed $(SEED) $(ARGS)
	$(BIN)/python -m tests.torture.files --seed $(SEED)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schema: setup
	$(BIN)/python -m tests.support.schema_file

# The peers that bgops is measured against.
.venv/.peers: .venv/.installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[bench]'
	@touch $@

bench: .venv/.peers
	$(BIN)/python -m benchmarks $(ARGS)
