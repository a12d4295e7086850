# go-nvml's header marks much of itself deprecated.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

# The commit whose exported API every later one keeps.
RELEASE := d849c26

# The PTX interpreter shares no memory between goroutines, and is 25 times slower when instrumented.
RACE := -vet=off -race -gcflags='github.com/epmesh/epmesh/internal/sim/ptx=-race=false'
RACE_PACKAGES := ./ep ./channels ./channels/inproc ./channels/ucx ./channels/p2p ./internal/mesh ./internal/exchange
C_SOURCES = $(shell git ls-files '*.c' '*.h' '*.cu' '*.cuh')
PYTHON_SOURCES = $(shell git ls-files '*.py') $(shell git grep -l '^.!/usr/bin/env python3')
SHELL_SOURCES = $(shell git grep -l '^.!/usr/bin/env bash')

PREFIX ?= /usr/local

.PHONY: build install wheel run lint kernels check-kernels check-api bench bench-channels gpu-check soak clean
.PHONY: test test-go test-python test-race test-rdma test-arm64 test-wheel test-engines
.PHONY: ucx bin/epbench bin/epbench-sim

build: bin/epbench

ucx:
	@scripts/need ucx

bin/epbench: ucx
	go build -o $@ ./cmd/epbench

bin/epbench-sim: ucx
	go build -tags cudasim -o $@ ./cmd/epbench

install: ucx
	scripts/libepmesh "$(DESTDIR)$(PREFIX)/lib"
	cd "$(DESTDIR)$(PREFIX)/lib" && mv libepmesh.so libepmesh.so.1 && ln -s libepmesh.so.1 libepmesh.so && mkdir -p pkgconfig
	install -D -m 644 capi/include/epmesh.h "$(DESTDIR)$(PREFIX)/include/epmesh.h"
	sed -e "s|@PREFIX@|$$(realpath -ms "$(PREFIX)")|" -e "s|@VERSION@|$$(sed -n 's/^#define EPMESH_VERSION //p' capi/include/epmesh.h)|" \
		capi/epmesh.pc.in >"$(DESTDIR)$(PREFIX)/lib/pkgconfig/epmesh.pc"

wheel: ucx
	scripts/wheel dist $(UCX_PREFIX)

run: bin/epbench
	bin/epbench run $(FLAGS)

test: ucx
	$(MAKE) --no-print-directory -j2 test-go test-python

test-go: bin/epbench bin/epbench-sim
	EPBENCH=$(CURDIR)/bin/epbench EPBENCH_SIM=$(CURDIR)/bin/epbench-sim go test -tags cudasim ./...

test-race: ucx
	go test -short $(RACE) $(RACE_PACKAGES)

test-python test-rdma test-arm64 test-wheel test-engines:
	scripts/$@

lint: ucx
	@scripts/need clang-format
	go vet -tags cudasim ./...
	CGO_ENABLED=0 GOARCH=arm64 go build ./ep ./ep/eptest ./kernels/cpu
	"$$(scripts/tool lint)/bin/golangci-lint" run ./...
	cd kernels/cpu/internal/asmgen && go vet ./... && "$$($(CURDIR)/scripts/tool lint)/bin/golangci-lint" run ./...
	cd scripts/apicheck && go vet ./... && "$$($(CURDIR)/scripts/tool lint)/bin/golangci-lint" run ./...
	clang-format --dry-run -Werror $(C_SOURCES)
	"$$(scripts/tool scripts)/bin/ruff" check --no-cache $(PYTHON_SOURCES)
	"$$(scripts/tool scripts)/bin/mypy" --strict --ignore-missing-imports --scripts-are-modules --cache-dir /dev/null $(PYTHON_SOURCES)
	"$$(scripts/tool torch)/bin/mypy" --strict --cache-dir /dev/null python/epmesh
	"$$(scripts/tool scripts)/bin/shellcheck" $(SHELL_SOURCES)

kernels:
	scripts/fatbin

check-kernels: ucx
	scripts/fatbin check
	CUDA_INCLUDE="$$(scripts/tool cuda)/targets/x86_64-linux/include" go test -count=1 ./kernels/cuda/launcher
	NVTX_INCLUDE="$$(scripts/tool nvtx)/targets/x86_64-linux/include" go test -count=1 ./kernels/cuda/internal/nvtx

check-api: ucx
	go -C scripts/apicheck test ./...
	scripts/check-api $(RELEASE)

bench: bin/epbench
	@scripts/need mpi
	bench/compare bin/epbench $(CASES)

bench-channels: bin/epbench
	@scripts/need netns nftables python
	bench/channels bin/epbench $(CASES) --plot $(or $(PLOT),bin/sweep.svg)

soak: ucx
	go test -count=1 -timeout 1h -v ./internal/membership -run Schedule -check.deep -check.schedules 1000000
	go test -count=1 -timeout 1h -v ./examples/elastic -elastic.kills 100
	go test -count=1 -timeout 1h -v ./cmd/epbench/internal/soak -run RandomKills -soak.events 200 $(FLAGS)

gpu-check: bin/epbench bin/epbench-sim
	scripts/gpu-check/bundle dist/gpu-check

clean:
	rm -rf bin dist
