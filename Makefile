# See docs/testing.md.

MODULES := . $(patsubst %/go.mod,./%,$(wildcard */go.mod))
PLATFORMS := linux/arm64 linux/386 darwin/arm64 windows/amd64

# The race detector needs cgo, which Go turns off when it finds no C compiler.
RACE := $(if $(filter 1,$(shell go env CGO_ENABLED)),-race)

# $(call each,COMMAND) runs COMMAND in every module.
each = set -e; for module in $(MODULES); do (cd $$module && $(1)); done

.PHONY: test test-plain compile-tests test-rdma soak soak-schedules soak-cycles soak-scale check vet lint cross abi
.NOTPARALLEL:

test: test-plain test-rdma

# By default every process under the race detector sleeps for a second at exit.
test-plain:
	$(call each,GORACE="atexit_sleep_ms=0 $$GORACE" go test -vet=off $(RACE) ./...)

# Fills the build cache for test-plain.
compile-tests:
	$(call each,go list $(RACE) -export -deps -test ./... >/dev/null)

test-rdma:
	go run ./internal/testkit/lab/rxe $(RXEFLAGS) $(addsuffix /...,$(MODULES))

# The full-size runs. soak-scale compares times, so it wants a quiet machine.
soak: soak-schedules soak-cycles soak-scale

soak-schedules:
	go test -count 1 -v ./integration/schedule -schedules 10000

soak-cycles:
	go test -count 1 -v -run '^TestCyclesLeaveNothingBehind$$' ./integration/production -cycles 50000

soak-scale:
	go test -count 1 -v -run '^TestCostPerConnectionIsFlat$$' ./integration/production -scale 10000

# Everything but the tests.
check: vet lint cross abi

vet:
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "gofmt -w" $$unformatted; exit 1; }
	$(call each,go vet ./... && go build ./... && go mod tidy -diff)

lint:
	scripts/install-linter.sh bin
	$(call each,"$(CURDIR)/bin/golangci-lint" run --config "$(CURDIR)/.golangci.yml" ./...)

# Compiling everything for each platform would take minutes. So all is type-checked,
# and only the packages in rdmanet and what they import are compiled.
cross:
	go build -o bin/ ./internal/testkit/lab/typecheck
	@set -e; for platform in $(PLATFORMS); do \
		echo $$platform; \
		export CGO_ENABLED=0 GOOS=$${platform%/*} GOARCH=$${platform#*/}; \
		bin/typecheck ./...; \
		if [ $$GOOS = linux ]; then bin/typecheck -tags rdmanet_dlopen ./verbs ./rdmanet; fi; \
		go build -gcflags='all=-N -l -dwarf=false' ./rdmanet/...; \
	done

abi:
	scripts/install-packages.sh libibverbs-dev librdmacm-dev gcc libc6-dev gcc-aarch64-linux-gnu libc6-dev-arm64-cross
	verbs/mkabi.sh --check
