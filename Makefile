TRANSPORT ?= pgmq-queue
ONLY ?=
TESTFLAGS ?= -race -count=1 -vet=off -timeout 30m

MODULES := $(dir $(wildcard ./go.mod _examples/go.mod _bench/go.mod _faults/go.mod))
CACHE := $(abspath $(or $(PGMILL_CACHE),.cache))
LINT_VERSION := 2.12.2
LINT_PREFIX := $(CACHE)/golangci-lint-$(LINT_VERSION)
GOLANGCI_LINT ?= $(LINT_PREFIX)/bin/golangci-lint
# Its results name files by path, so those of another checkout can fail this one.
export GOLANGCI_LINT_CACHE ?= $(abspath .cache/lint-results)

# Runs a command in every module, and fails at the end if any run failed.
in_modules = status=0; for module in $(MODULES); do \
	echo "cd $$module && $(1)"; (cd $$module && $(1)) || status=1; done; exit $$status

.PHONY: test test-modules test-without-race lint demo shop bench faults servers

test: test-modules test-without-race

test-modules:
	@$(call in_modules,go test $(TESTFLAGS) ./...)

# Watermill's own suite has a data race, and the deepest backlogs would take too long with the detector.
test-without-race:
	go test -count=1 -vet=off -parallel 8 -run WatermillSuite ./pgmqpubsub
	go test -count=1 -vet=off -run 'TestSuite//DeepBacklog' ./transport

# With -race, the linters reuse what the tests have compiled. One file is built only without it.
lint: $(GOLANGCI_LINT)
	@$(call in_modules,go vet -race ./...)
	@$(call in_modules,GOFLAGS='$(GOFLAGS) -race' '$(GOLANGCI_LINT)' run --allow-parallel-runners ./...)
	go vet ./pgmqpubsub
	'$(GOLANGCI_LINT)' run --allow-parallel-runners ./pgmqpubsub

demo:
	cd _examples && go run ./shop demo -transport $(TRANSPORT)

shop:
	cd _examples && go run ./shop serve -transport $(TRANSPORT)

bench:
	cd _bench && go run . -only "$(ONLY)"

faults:
	cd _faults && go run ./cmd/faults

# Installs ahead of time what the tests would install on first use.
servers:
	go run ./internal/testenv/cmd/install

# conda-forge's build takes seconds to fetch; compiling one takes minutes.
$(LINT_PREFIX)/bin/golangci-lint:
	{ command -v micromamba >/dev/null && micromamba create --yes --quiet --prefix '$(LINT_PREFIX)' \
		--root-prefix '$(CACHE)/micromamba-lint' --override-channels --channel conda-forge golangci-lint=$(LINT_VERSION); } || \
	GOBIN='$(LINT_PREFIX)/bin' go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)
