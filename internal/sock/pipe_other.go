//go:build !linux

package sock

import "syscall"

// Pipe cannot be made, since only Linux has splice.
type Pipe struct{}

// NewPipe fails.
func NewPipe() (*Pipe, error) { return nil, Unsupported }

// Close does nothing.
func (*Pipe) Close() {}

// Len returns zero.
func (*Pipe) Len() int { return 0 }

// Fill fails.
func (*Pipe) Fill(syscall.Conn, func(func(int) int)) error { return Unsupported }

// Flush fails.
func (*Pipe) Flush(syscall.Conn, int) (int, error) { return 0, Unsupported }

// Take fails.
func (*Pipe) Take() ([]byte, error) { return nil, Unsupported }
