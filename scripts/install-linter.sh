#!/usr/bin/env bash
# Puts the project's version of golangci-lint into the given folder. It is kept in
# the user's cache. Building it takes minutes, so with micromamba it comes ready-made.
set -euo pipefail

version=2.12.2
go_release=$(go env GOVERSION | grep -oE 'go[0-9]+\.[0-9]+')
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rdmanet-lint/$version-$go_release
linter=$cache/bin/golangci-lint

# The linter cannot read what a newer release of Go has compiled.
usable() { [[ $("$linter" version 2>/dev/null) == *" built with $go_release"[.\ ]* ]]; }

if ! usable && command -v micromamba >/dev/null; then
	rm -rf "$cache"
	micromamba create --quiet --yes --prefix "$cache" --override-channels --channel conda-forge "golangci-lint=$version" || true
fi
if ! usable; then
	echo "building golangci-lint $version" >&2
	rm -rf "$cache"
	GOBIN=$cache/bin go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$version"
fi
mkdir -p "$1"
ln -sf "$linter" "$1/golangci-lint"
