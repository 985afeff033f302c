PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: install demo test lint docs

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg requirements.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	bash examples/demo/train.sh $(FLAGS)

test: install
	$(VENV)/bin/python -m pytest -q $(FLAGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy swiftrl

docs: install
	$(VENV)/bin/python -m swiftrl.options.reference > docs/flags.md
