# Each target installs what it needs into $(VENV). To use an environment as it is: make test VENV=path INSTALL=no
PYTHON ?= python3
VENV ?= .venv
INSTALL ?= yes
ARGS ?=
RUN := $(VENV)/bin/python

needs = $(if $(filter yes,$(INSTALL)),$(VENV)/.installed-$(1))

.PHONY: demo test lint bench

demo: $(call needs,models)
	$(RUN) examples/demo.py $(ARGS)

# Tests start many processes, and each would compile the package again where Python may not write bytecode.
test: lint
	$(RUN) -m compileall -q torchkiln conformance
	$(RUN) -m pytest -n auto --maxprocesses 8 $(ARGS)

lint: $(call needs,test)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports

bench: $(call needs,bench)
	$(RUN) -m benchmarks $(ARGS)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --editable ".[$*]"
	touch $@

.PHONY: conformance
conformance: $(call needs,test)
	$(RUN) -m conformance --table docs/operators.md $(ARGS)

.PHONY: models
models: $(call needs,test)
	$(RUN) -m conformance.models --table docs/models.md $(ARGS)

.PHONY: large
large: $(call needs,test)
	$(RUN) -m benchmarks.checkpoints
	$(RUN) -m benchmarks.large layers
	$(RUN) -m benchmarks.large layers --external
	$(RUN) -m benchmarks.large table

.PHONY: neon
neon: $(call needs,test)
	$(RUN) -m conformance.neon $(ARGS)
	$(RUN) -m conformance.neon_dots

.PHONY: fit
fit: $(call needs,test)
	$(RUN) -m benchmarks.fitting $(ARGS)

.PHONY: arm-estimates
arm-estimates: $(call needs,test)
	$(RUN) -m benchmarks.inner_loops $(ARGS)

.PHONY: fuzz
fuzz: fuzz-rewrites
	$(RUN) -m conformance.programs $(ARGS)

.PHONY: fuzz-rewrites
fuzz-rewrites: $(call needs,test)
	$(RUN) -m conformance.rewrites

.PHONY: c-sweep
c-sweep: $(call needs,test)
	$(RUN) -m conformance.c_sweep $(ARGS)

.PHONY: stock
stock: $(call needs,stock)
	$(RUN) -m conformance.stock --log build/stock/samples.jsonl $(ARGS)
	$(RUN) -m benchmarks.stock

.PHONY: generators
generators: $(call needs,test)
	$(RUN) -m conformance.generators $(ARGS)

.PHONY: libraries
libraries: $(call needs,test)
	$(RUN) -m conformance.libraries $(ARGS)

.PHONY: long
long: $(call needs,test)
	$(RUN) -m pytest -n auto --maxprocesses 8 -m long $(ARGS)

.PHONY: architectures
architectures: $(call needs,test)
	$(RUN) -m conformance.architectures $(ARGS)
