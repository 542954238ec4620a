//go:build !linux

package rdma

func checkMemlock() error { return nil }
