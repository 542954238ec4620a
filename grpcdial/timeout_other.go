//go:build !linux

package grpcdial

import "time"

func setUserTimeout(uintptr, time.Duration) error { return nil }
