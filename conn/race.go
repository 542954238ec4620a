//go:build race

package conn

import "sync/atomic"

// The race detector counts a write to a socket as happening before the read that
// sees it, and programs rely on that. It cannot see a ring, so this stands in.
var ioSync atomic.Uint32

func raceRelease() { ioSync.Add(1) }
func raceAcquire() { ioSync.Load() }
