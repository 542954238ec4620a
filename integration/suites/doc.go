// Package suites runs the tests of other projects on rdmanet's connections, in copies of their
// modules in which package swap stands in for package net.
package suites
