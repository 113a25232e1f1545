# Each target sets up what it needs. PYTHON=... names the interpreter to start from.
PYTHON ?= python3
ENV := $(PYTHON) tools/environment.py
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo quick test docs families

demo:
	@python="$$($(ENV) demo)" && "$$python" -m megawatt demo

quick:
	@$(PYTHON) tools/run_tests.py quick

test:
	@$(PYTHON) tools/run_tests.py

families:
	@python="$$($(ENV) demo)" && "$$python" tools/families.py && "$$python" tools/write_docs.py

docs:
	@python="$$($(ENV) demo)" && "$$python" tools/write_docs.py
