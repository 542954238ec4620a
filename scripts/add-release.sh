#!/usr/bin/env bash
# Copies the examples of a release into integration/release/testdata, where the
# tests build and run them against the working tree. See docs/testing.md.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ $# -ne 1 ]]; then
	echo "usage: $0 TAG-OR-COMMIT" >&2
	exit 2
fi
files=$(git ls-tree -r --name-only "$1")
release=integration/release/testdata/${1//\//-}
mkdir "$release"

# The tests in examples/ use internal packages, so they are left out.
{
	grep '^examples/' <<<"$files" | grep -v '_test\.go$'
	grep -E '(^|/)example_test\.go$' <<<"$files" | grep -vE '(^|/)(internal|testdata)/'
} | xargs git archive "$1" | tar -x -C "$release"

# The example of verbs needs a device, so it declares no output and go test would
# not run it. It becomes a program.
mv "$release/verbs/example_test.go" "$release/verbs/example.go"
sed -i.orig -e 's/^package verbs_test$/package main/' -e 's/^func Example()/func main()/' "$release/verbs/example.go"
rm "$release/verbs/example.go.orig"
