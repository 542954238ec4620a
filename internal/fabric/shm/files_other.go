//go:build !linux

package shm

import "github.com/go-rdma/rdma/internal/fabric"

// Memory is zeroed memory. Nothing shares it on this system.
type Memory struct{ Bytes []byte }

// NewMemory returns size bytes, aligned for any word.
func NewMemory(size int) (*Memory, error) { return &Memory{make([]byte, size, (size+63)&^63)}, nil }

// Fence does nothing.
func (*Memory) Fence(_, _ Page) error { return nil }

// CloseFile does nothing.
func (*Memory) CloseFile() {}

// Free does nothing.
func (*Memory) Free() {}

// Files passes shared memory to the peer of a link.
type Files struct{}

// FilesOf returns nil.
func FilesOf(fabric.Link) *Files { return nil }

// SameUser reports false.
func (*Files) SameUser() bool { return false }

// PeerExited reports false.
func (*Files) PeerExited() bool { return false }

// Send fails.
func (*Files) Send(*Memory, bool) (FileID, error) { return 0, errUnsupported }

// Map fails.
func (*Files) Map(FileID, int, bool) ([]byte, error) { return nil, errUnsupported }

// Decline does nothing.
func (*Files) Decline(FileID) {}

// Close does nothing.
func (*Files) Close() {}
