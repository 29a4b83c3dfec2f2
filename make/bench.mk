# make bench [ARGS='NAME ... --quick']. See docs/performance.md.

.PHONY: bench install-llama-cpp

# Without bytecode on disk, every start-up that is timed would compile torch again.
bench: .venv/.installed-dev
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m benchmarks $(if $(MODEL),--model '$(MODEL)') $(ARGS)

# A peer. It is compiled here, since a build for any CPU is several times slower.
install-llama-cpp: install
	CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' $(BIN)/pip install --quiet --no-cache-dir \
		--constraint constraints.txt --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf==0.19.0
