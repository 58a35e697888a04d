# `make demo` and `make test` set up everything that they need.
PYTHON ?= python3
BIN := .venv/bin
CMAKE_FLAGS ?=
PACKAGE_SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find cmake include src python -not -path '*/__pycache__*')

.PHONY: demo test test-python bench lint format clean system

demo: .venv/tiffin.installed
	$(BIN)/python examples/demo.py

test: test-release test-python

test-python: .venv/tiffin.installed .venv/dev.installed
	$(BIN)/python -m pytest

# test-release, test-asan and test-tsan: the C++ tests under that CMake preset.
test-%: | system
	cmake --preset $* $(CMAKE_FLAGS)
	cmake --build --preset $*
	ctest --preset $* --parallel $$(nproc)

bench: .venv/tiffin.installed
	scripts/install-system-packages fio
	$(BIN)/tiffin bench --all --disk build

lint: .venv/dev.installed
	scripts/lint

format: .venv/dev.installed
	scripts/lint --fix

clean:
	rm -rf build .venv

system:
	@scripts/install-system-packages

$(BIN)/pip: | system
	$(PYTHON) -m venv .venv

.venv/%.installed: requirements/%.txt | $(BIN)/pip
	$(BIN)/pip install --progress-bar off -r $<
	touch $@

.venv/dev.installed: .venv/demo.installed

.venv/tiffin.installed: .venv/demo.installed $(PACKAGE_SOURCES)
	$(BIN)/pip install --no-build-isolation --no-deps .
	touch $@
