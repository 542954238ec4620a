//go:build !amd64 || race

package link

// Copy is the built-in copy, which the race detector can follow.
func Copy(dst, src []byte) int { return copy(dst, src) }
