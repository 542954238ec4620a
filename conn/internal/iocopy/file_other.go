//go:build !linux

package iocopy

import (
	"errors"
	"syscall"
)

// Only Linux has rings, so no file is told from any other reader here.
func kindOf(syscall.RawConn) kind { return other }

func appends(syscall.RawConn) bool { return false }

type file struct {
	raw    syscall.RawConn
	direct bool
}

func (*file) Read([]byte) (int, error) { return 0, errors.ErrUnsupported }
func (*file) unread(int) error         { return errors.ErrUnsupported }

func setDirect(syscall.RawConn, bool) error { return errors.ErrUnsupported }
