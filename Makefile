PYTHON ?= python3
# The release that the tests and the figures in docs/ were run with.
TORCH ?= torch==2.13.0

OPTIMUM := .venv-optimum
TRANSFORMERS5 := .venv

.PHONY: test lint demo format

test: lint $(OPTIMUM)/installed
	$(TRANSFORMERS5)/bin/pytest -n 2
	$(OPTIMUM)/bin/pytest -n 2

lint: $(TRANSFORMERS5)/installed
	$(TRANSFORMERS5)/bin/ruff check .
	$(TRANSFORMERS5)/bin/ruff format --check .
	$(TRANSFORMERS5)/bin/mypy
	$(TRANSFORMERS5)/bin/lint-imports

format: $(TRANSFORMERS5)/installed
	$(TRANSFORMERS5)/bin/ruff format .
	$(TRANSFORMERS5)/bin/ruff check --fix .

demo: $(OPTIMUM)/installed
	$(OPTIMUM)/bin/accelerate launch recipes/bert_to_rbt3.py $(FLAGS)

$(OPTIMUM)/installed: PACKAGES := -e ".[optimum,test]"
$(TRANSFORMERS5)/installed: PACKAGES := -e ".[test,lint]" "transformers>=5.27"

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet "$(TORCH)"
	$*/bin/pip install --quiet $(PACKAGES)
	touch $@
