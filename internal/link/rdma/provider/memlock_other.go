//go:build !linux

package provider

func checkMemlock() error { return nil }
