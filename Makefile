PYTHON ?= python3
BIN := .venv/bin

.PHONY: install serve train-probes lint test
.DEFAULT_GOAL := serve

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

serve: install
	$(BIN)/checkengine serve $(if $(MODEL),--model '$(MODEL)') $(if $(BUNDLE),--bundle '$(BUNDLE)') $(ARGS)

train-probes: install
	$(BIN)/checkengine train $(if $(MODEL),--model '$(MODEL)') \
		$(if $(QUESTIONS),--questions '$(QUESTIONS)') $(if $(RECIPE),--recipe '$(RECIPE)') \
		$(if $(OUT),--out '$(OUT)') $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -m 'not vllm and not clients' $(ARGS)

include make/bench.mk
include make/clients.mk
include make/vllm.mk
