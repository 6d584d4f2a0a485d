# Each target but test-cuda first installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
OLDEST_PYTHON ?= python3.10
GUEST ?= .venv-guest
STACKS ?= .stacks
RECIPE ?= smoke
DEVICE ?= cuda
OUT ?= runs/$(shell date -u +%Y%m%d-%H%M%S)-$(basename $(notdir $(RECIPE)))
# Read the clock once.
OUT := $(OUT)

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.rlqual-installed
# The public half of the key that `rlqual run` makes and signs with.
PUB ?= $(shell $(BIN)/python -c 'import platformdirs; print(platformdirs.user_config_path("rlqual") / "rlqual.pub")')

.PHONY: run test test-long test-guest test-deepspeed test-vllm test-old-trl test-verl test-cuda lint install install-guest

## Qualify RECIPE, then verify its receipt. ARGS go to `rlqual run`.
## A qualified run has no more use for its checkpoints, which take gigabytes; the receipt holds their digests.
run: $(INSTALLED)
	$(BIN)/rlqual run $(RECIPE) --out "$(OUT)" $(ARGS)
	rm -rf "$(OUT)/checkpoints"
	$(BIN)/rlqual verify "$(OUT)" --key "$(PUB)"

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

## Real models, a cluster, fresh installs and random kills.
test-long: $(INSTALLED)
	$(BIN)/python -m pytest -m long $(ARGS)

## Tests in environments that have no rlqual: the oldest Python and packages that we support, and a bare GPU host's.
test-guest: $(INSTALLED) install-guest
	RLQUAL_GUEST_PYTHON="$(abspath $(GUEST))/bin/python" $(BIN)/python -m pytest -n 2 --dist worksteal -m guest tests/guest tests/cuda $(ARGS)

## Real stacks on a CPU, each in an environment of its own under $(STACKS).
STACK_TESTS = RLQUAL_STACKS="$(abspath $(STACKS))" $(BIN)/python -m pytest -m stack $(ARGS)
test-deepspeed test-vllm test-verl: test-%: $(INSTALLED) $(STACKS)/%/.installed
	$(STACK_TESTS) tests/stacks/test_$*.py

test-old-trl: $(INSTALLED) $(patsubst %,$(STACKS)/trl-%/.installed,0.19 0.24 0.29 1.0)
	$(STACK_TESTS) tests/stacks/test_old_trl.py

## Offline, with whatever $(PYTHON) has; it installs nothing. DEVICE=cpu rehearses it at a small size.
test-cuda:
	PYTHONPATH="$(CURDIR)" HF_HUB_OFFLINE=1 $(PYTHON) -m tests.cuda.suite --device $(DEVICE) --out "$(OUT)" $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

install-guest: $(GUEST)/.installed

$(GUEST)/.installed: tests/guest/oldest.txt
	$(OLDEST_PYTHON) -m venv $(GUEST)
	$(GUEST)/bin/pip install --quiet --requirement $<
	touch $@

$(STACKS)/%/.installed: tests/stacks/environments/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

$(STACKS)/vllm/.installed: tests/stacks/environments/vllm.txt tests/stacks/environments/build_vllm.py
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python tests/stacks/environments/build_vllm.py
	touch $@

# These borrow torch and the other packages from $(VENV), but not rlqual.
$(STACKS)/trl-%/.installed: tests/stacks/environments/trl-%.txt $(INSTALLED)
	$(BIN)/python -m venv $(@D)
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' > $$(echo $(@D)/lib/python*/site-packages)/shared.pth
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
