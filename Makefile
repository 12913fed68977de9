# Everything is installed under build/. See docs/development.md.
PYTHON ?= python3
ARCHS ?= all
HOST_PYTHON ?= 3.12

.PHONY: demo test lint format build-env wheel dist release-check gpu-bundle validation-status shipped-tuning figures clean
.PHONY: lint-build lint-kernels lint-python lint-docs lint-cpp

# Three environments: the wheel's build pins an old jaxlib, and the demo should not wait for PyTorch.
BUILD_ENV := build/env/build
DEMO_ENV := build/env/demo
TEST_ENV := build/env/test
comma := ,
TREE = build/cmake/$(subst $(comma),-,$(ARCHS))
WHEELS = $(TREE)/wheel
PIP := -m pip --quiet --disable-pip-version-check
CXX_FILES = $(shell find include src tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
export MERGANSER_ARCHS = $(ARCHS)

build/env/%/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Merganser needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv build/env/$*

$(TEST_ENV)/ready: pyproject.toml | $(TEST_ENV)/bin/python
	$(TEST_ENV)/bin/python $(PIP) install 'pip>=25.1'
	$(TEST_ENV)/bin/python $(PIP) install --no-compile --group test --group lint
	touch $@

build-env: | $(BUILD_ENV)/bin/python
	$(BUILD_ENV)/bin/python tools/build_backend.py > $(BUILD_ENV)/requirements.txt
	$(BUILD_ENV)/bin/python $(PIP) install --no-compile -r $(BUILD_ENV)/requirements.txt

wheel: build-env
	rm -rf $(WHEELS)
	PATH="$(abspath $(BUILD_ENV))/bin:$$PATH" $(BUILD_ENV)/bin/python $(PIP) wheel . --no-deps --no-build-isolation \
	  --wheel-dir $(WHEELS) --config-settings=build-dir=$(TREE) \
	  $(addprefix --config-settings=cmake.define.MERGANSER_,$(OPTIONS))

define install_wheel
	$(1)/bin/python $(PIP) install --force-reinstall --no-deps $(WHEELS)/*.whl
	$(1)/bin/python $(PIP) install $(WHEELS)/*.whl
endef

demo: ARCHS = native
demo: wheel | $(DEMO_ENV)/bin/python
	$(call install_wheel,$(DEMO_ENV))
	$(DEMO_ENV)/bin/merganser demo

test: OPTIONS += TESTS=ON
test: wheel $(TEST_ENV)/ready
	$(call install_wheel,$(TEST_ENV))
	$(TREE)/merganser-tests --gtest_brief=1
	PATH="$(abspath $(TEST_ENV))/bin:$$PATH" $(TEST_ENV)/bin/python -m pytest -q -n 2

# In parts, for `make -j`.
lint: lint-kernels lint-python lint-docs lint-cpp

lint-build: OPTIONS += TESTS=ON WERROR=ON
lint-build: wheel $(TEST_ENV)/ready
	$(call install_wheel,$(TEST_ENV))

lint-kernels: lint-build
	$(TEST_ENV)/bin/python tools/check_layout.py
	$(TEST_ENV)/bin/python tools/check_kernels.py $(TREE)

lint-python: lint-build
	$(TEST_ENV)/bin/ruff format --check
	$(TEST_ENV)/bin/ruff check
	$(TEST_ENV)/bin/mypy

lint-docs: lint-build
	$(TEST_ENV)/bin/python tools/figures.py --check
	$(TEST_ENV)/bin/python tools/reference.py --check
	$(TEST_ENV)/bin/python tools/charts.py --check

lint-cpp: lint-build
	@$(TEST_ENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(TEST_ENV)/bin/python tools/tidy.py $(TREE)

format: $(TEST_ENV)/ready
	@$(TEST_ENV)/bin/clang-format -i $(CXX_FILES)
	$(TEST_ENV)/bin/ruff check --fix-only
	$(TEST_ENV)/bin/ruff format

dist: build-env
	$(BUILD_ENV)/bin/python $(PIP) install 'auditwheel>=6.4' patchelf nvidia-cuda-nvdisasm==13.5.76
	PATH="$(abspath $(BUILD_ENV))/bin:$$PATH" $(BUILD_ENV)/bin/python tools/dist.py \
	  $(if $(PROCESSORS),--processors $(PROCESSORS)) $(if $(AARCH64_PYTHON),--aarch64-python '$(AARCH64_PYTHON)')

release-check: WHEEL ?= $(wildcard dist/*_$(shell uname -m).whl)
release-check: $(TEST_ENV)/ready
	$(if $(PREVIOUS),,$(error name the last release: make release-check PREVIOUS=<wheel>))
	$(if $(WHEEL),,$(error there is no wheel in dist/: run make dist, or set WHEEL))
	$(TEST_ENV)/bin/python tools/release_check.py "$(PREVIOUS)" "$(WHEEL)" $(if $(CHANGED),--changed $(CHANGED))

gpu-bundle: wheel
	$(BUILD_ENV)/bin/python tools/gpu_bundle.py $(WHEELS)/*.whl --python $(HOST_PYTHON)

shipped-tuning: wheel $(TEST_ENV)/ready
	$(call install_wheel,$(TEST_ENV))
	$(TEST_ENV)/bin/python tools/ship_tuning.py

validation-status: ARCHS = 90,100
validation-status: wheel
	@$(BUILD_ENV)/bin/python tools/provenance.py $(WHEELS)/*.whl

figures: $(TEST_ENV)/ready
	$(PYTHON) tools/figures.py
	$(PYTHON) tools/reference.py
	$(TEST_ENV)/bin/python tools/charts.py

clean:
	rm -rf build dist
