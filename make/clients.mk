# The clients of docs/clients.md, in an environment of their own. The service runs in the usual one.

CLIENTS_VENV ?= .venv-clients
CLIENTS_PINS := make/clients-requirements.txt

.PHONY: test-clients

# Few of their modules are ever imported, so compiling them all would take most of the time.
$(CLIENTS_VENV)/.installed: $(CLIENTS_PINS)
	$(PYTHON) -m venv $(CLIENTS_VENV)
	$(CLIENTS_VENV)/bin/pip install --quiet --no-deps --no-compile --requirement $(CLIENTS_PINS)
	touch $@

test-clients: .venv/.installed-dev $(CLIENTS_VENV)/.installed
	CLIENTS_VENV='$(abspath $(CLIENTS_VENV))' $(BIN)/pytest -m clients tests/clients $(ARGS)
