//go:build !linux

package link

// MapPages returns zeroed memory. No device uses it on this system, so the Go
// heap will do.
func MapPages(size int) ([]byte, error) { return make([]byte, size), nil }

// UnmapPages frees what MapPages returned.
func UnmapPages([]byte) {}
