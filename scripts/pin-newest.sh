#!/usr/bin/env bash
# Pins the newest version of every dependency in .ci/newest/go.mod. The workspace beside
# it joins that module with the library and integration, which raises theirs.
set -euo pipefail
cd "$(dirname "$0")/../.ci/newest"

modules=$(awk '$1 ~ /\./ && $2 ~ /^v/ { print $1 "@latest" }' ../../go.mod ../../integration/go.mod | sort -u)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
printf 'module newest\n\ngo 1.24\n' >"$work/go.mod" # go get raises the line as far as needed
# shellcheck disable=SC2086 # one word for each module
GOWORK=off go get -C "$work" $modules

rm -f go.work go.work.sum
cp "$work"/go.{mod,sum} .
go work init . ../.. ../../integration
go work edit -go="$(awk '$1 == "go" { print $2 }' go.mod)"
go list -deps -test github.com/go-rdma/rdma/... >/dev/null # fills go.work.sum
