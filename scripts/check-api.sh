#!/usr/bin/env bash
# Checks that the exported API is the one recorded in api/. With --record, records
# the present one, unless that would break a program.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."

if [[ $# -gt 1 || ${1---record} != --record ]]; then
	echo "usage: $0 [--record]" >&2
	exit 2
fi

module=github.com/go-rdma/rdma
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
GOBIN=$work go install golang.org/x/exp/cmd/apidiff@v0.0.0-20261121134650-e1094eeca1b5

# One platform, so that the verdict is the same on every machine.
export GOOS=linux GOARCH=amd64 CGO_ENABLED=0
mkdir -p api

status=0
complain() {
	printf '%s\n' "$@" >&2
	status=1
}

public=$(go list -f '{{if ne .Name "main"}}{{.ImportPath}}{{end}}' ./... | grep -vE '/(internal|integration|examples)(/|$)')
for record in api/*.gz; do
	package=$module/$(basename "$record" .gz | tr - /)
	grep -qx "$package" <<<"$public" || complain "$package is gone, which would break programs."
done

for package in $public; do
	record=api/$(tr / - <<<"${package#"$module"/}").gz
	broken='' changed='a new package'
	if [[ -e $record ]]; then
		gzip -dc "$record" >"$work/old"
		changed=$("$work/apidiff" "$work/old" "$package")
		[[ -z $changed ]] || broken=$("$work/apidiff" -incompatible "$work/old" "$package")
	fi
	if [[ -n $broken ]]; then
		complain "$package:" "$broken" "That would break programs. The exported API may only grow."
	elif [[ -n $changed && ${1-} == --record ]]; then
		GOFLAGS=-trimpath "$work/apidiff" -w "$work/new" "$package"
		gzip -9n <"$work/new" >"$record"
	elif [[ -n $changed ]]; then
		complain "$package:" "$changed" "These names will stay for good. If they are right, run: $0 --record"
	fi
done
exit $status
