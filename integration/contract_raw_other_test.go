//go:build !linux

package integration

var rawRules []rule
