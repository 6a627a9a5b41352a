# Each target makes its own virtual environment, and needs only Python and a C++ compiler.
#
#   make demo                        train a small model through the NVMe tier
#   make check                       run a few tests of every package, in about a minute
#   make test                        run the tests
#   make test-transformers5          compare the model families with transformers 5 too
#   make lint                        check style and types
#   make test PYTHON=python3.12      choose the interpreter
#   make test EXTRAS=test            leave out PyTorch and the tests that compare with it
#   make test PYTEST_ARGS='-k adamw' choose tests; '-m exhaustive' runs those that are left out

PYTHON ?= python3
PYTEST_ARGS ?=

# Modules are compiled when first imported. Without that cache, each process that a test starts
# would compile JAX again.
unexport PYTHONDONTWRITEBYTECODE

VERSION := $(shell "$(PYTHON)" -c \
  'import sys; sys.version_info >= (3, 11) and print("%d.%d" % sys.version_info[:2])')
ifeq ($(VERSION),)
$(error $(PYTHON) is not Python 3.11 or newer; name one with PYTHON=)
endif

# The reference models are those of transformers 4, which suits the versions pinned for Python 3.11.
ifeq ($(VERSION),3.11)
EXTRAS ?= test,reference
else
EXTRAS ?= test
endif

comma := ,
DEMO_ENV := .venv-demo-$(VERSION)
TEST_ENV := .venv-test-$(VERSION)
TRANSFORMERS_5 := .venv-transformers5-$(VERSION)
PYTEST := $(TEST_ENV)/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# The install is editable, so only these call for another.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard native/*)

# $(call install,requirement) installs into the environment that holds the target, a stamp file.
define install
"$(PYTHON)" -m venv $(@D)
$(@D)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '$(1)'
touch $@
endef

.PHONY: demo environment check test test-transformers5 lint clean

demo: $(DEMO_ENV)/installed
	$(DEMO_ENV)/bin/jinfinity train

environment: $(TEST_ENV)/installed-$(EXTRAS)

check: environment
	$(PYTEST) -m quick $(PYTEST_ARGS)

test: environment
	$(PYTEST) $(PYTEST_ARGS)

# With this variable a test fails, rather than skips, if transformers 5 or a family of it is missing.
test-transformers5: environment $(TRANSFORMERS_5)/installed
	JINFINITY_REQUIRE_TRANSFORMERS_5=1 PYTHONPATH="$(CURDIR)/$(TRANSFORMERS_5)" \
	  $(PYTEST) -m transformers5 tests/models tests/inference $(PYTEST_ARGS)

# mypy reads the dependencies' types, so the linters share the tests' environment.
lint: environment
	$(TEST_ENV)/bin/ruff check
	$(TEST_ENV)/bin/ruff format --check
	$(TEST_ENV)/bin/lint-imports --no-logo --no-cache
	$(TEST_ENV)/bin/mypy

clean:
	rm -rf .venv-demo-* .venv-test-* .venv-transformers5-*

$(DEMO_ENV)/installed: $(BUILD_INPUTS)
	$(call install,.)

$(TEST_ENV)/installed-$(EXTRAS): $(BUILD_INPUTS)
	$(call install,.[lint$(comma)$(EXTRAS)])

# These few packages go ahead of the tests' environment, whose PyTorch they share.
$(TRANSFORMERS_5)/installed: constraints-transformers5.txt | environment
	rm -rf $(@D)
	$(TEST_ENV)/bin/python -m pip install --quiet --no-compile --no-deps --target $(@D) --requirement $<
	touch $@
