#!/usr/bin/env bash
# Checks that adding the library upgrades nothing in a module that is on Go 1.24,
# gRPC 1.67 and Prometheus's client 1.21: not its go line, and no module of its graph.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
library=github.com/go-rdma/rdma
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export GOWORK=off

if grep -E '^(replace|exclude)\b' "$root/go.mod"; then
	echo "go install refuses a module whose go.mod has replace or exclude" >&2
	exit 1
fi

imports() {
	echo "package main"
	printf 'import _ "%s"\n' "$@"
}

versions() {
	grep -E '^(go|toolchain) ' go.mod
	go list -m -f '{{.Path}} {{.Version}}' all
}

# Go takes 1.24 to be older than 1.24.0.
for go_line in 1.24 1.24.0; do
	mkdir "$work/$go_line"
	cd "$work/$go_line"
	cat >go.mod <<-END
		module user
		go $go_line
		require github.com/prometheus/client_golang v1.21.0
		require google.golang.org/grpc v1.67.0
	END
	imports google.golang.org/grpc github.com/prometheus/client_golang/prometheus >main.go
	echo "func main() {}" >>main.go
	go mod tidy
	versions >before

	imports $library/{rdmanet,grpcdial,rdmaprom} >library.go
	go mod edit -require $library@v0.0.0 -replace "$library=$root"
	go mod tidy
	versions >after

	awk 'NR == FNR { was[$1] = $2; next }
		($1 in was || $1 == "toolchain") && was[$1] != $2 { print "raised:", $1, was[$1], "=>", $2; raised = 1 }
		END { exit raised }' before after
	go build -o user .
	echo "go $go_line: nothing is raised"
done
