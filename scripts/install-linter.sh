#!/usr/bin/env bash
# Puts the project's version of golangci-lint into the given folder. It is built
# once for each version of Go, and kept in the user's cache.
set -euo pipefail

version=2.15.0
linter=$1/golangci-lint
go_version=$(go env GOVERSION)

[[ $("$linter" version 2>/dev/null) == *"version $version built with $go_version "* ]] && exit 0

cache=${XDG_CACHE_HOME:-$HOME/.cache}/rdmanet-lint/$version-$go_version
if [[ ! -x $cache/golangci-lint ]]; then
	echo "building golangci-lint $version" >&2
	GOBIN=$cache go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$version"
fi
mkdir -p "$1"
ln -sf "$cache/golangci-lint" "$linter"
