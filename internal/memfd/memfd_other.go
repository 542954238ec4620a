//go:build !linux

package memfd

// Memory is zeroed memory. Nothing shares it on this system.
type Memory struct{ Bytes []byte }

// New returns size bytes, aligned for any word.
func New(size int) (*Memory, error) { return &Memory{make([]byte, size, (size+63)&^63)}, nil }

// Fence does nothing.
func (*Memory) Fence(_, _ Page) error { return nil }

// CloseFile does nothing.
func (*Memory) CloseFile() {}

// Free does nothing.
func (*Memory) Free() {}
