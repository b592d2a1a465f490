PYTHON ?= python$(shell cat .python-version)

OPTIMUM := .venv-optimum
TRANSFORMERS5 := .venv
SERVING := .venv-serving

.PHONY: test lint demo format chromium

test: lint $(OPTIMUM)/installed $(SERVING)/installed chromium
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

# The report's page is tested in a real browser.
chromium:
	@command -v chromium >/dev/null || [ -n "$$CHROMIUM" ] \
		|| { apt-get update -qq && apt-get install -y -qq chromium; } \
		|| echo "Chromium could not be installed, so its test is skipped. Install it, or set CHROMIUM to its path."

demo: $(OPTIMUM)/installed
	$(OPTIMUM)/bin/accelerate launch recipes/bert_to_rbt3.py $(FLAGS)

# sentence-transformers 6 and PEFT 1 need transformers 5, and pip is slow to find that out.
$(OPTIMUM)/installed: PACKAGES := -e ".[optimum,test]" "sentence-transformers<6" "peft<1"
$(TRANSFORMERS5)/installed: PACKAGES := -e ".[test,lint]" "transformers>=5.27"

# What a serving image holds, unpinned as its user would install it.
$(SERVING)/installed: .python-version
	$(PYTHON) -m venv --clear $(SERVING)
	$(SERVING)/bin/pip install --quiet onnxruntime tokenizers numpy huggingface_hub jinja2
	touch $@

%/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear $*
	$*/bin/pip install --quiet $(PACKAGES)
	touch $@
