//go:build !linux

package verbsload

func yieldThread() {}
