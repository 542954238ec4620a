// Package release tests that programs which follow the docs of a release keep
// working. It builds the examples of each release in testdata against the working
// tree, runs them, and checks what they print. scripts/add-release.sh adds one.
package release
