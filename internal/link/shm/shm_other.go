//go:build !linux

package shm

import (
	"context"
	"syscall"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/wire"
)

// Dial fails.
func (Transport) Dial(context.Context, link.Address, wire.Intro, *settings.Settings) (*link.Session, error) {
	return nil, sock.Unsupported
}

// Listen fails.
func (Transport) Listen(sock.Binding, *settings.Settings) (link.Door, error) {
	return nil, sock.Unsupported
}

// Locate implements [link.Transport].
func (Folder) Locate(syscall.RawConn, sock.Target, *settings.Settings) (link.Address, error) {
	return link.Address{}, link.ErrUnused
}

// Dial implements [link.Transport].
func (Folder) Dial(context.Context, link.Address, wire.Intro, *settings.Settings) (*link.Session, error) {
	return nil, sock.Unsupported
}

// Listen implements [link.Transport].
func (Folder) Listen(sock.Binding, *settings.Settings) (link.Door, error) { return nil, link.ErrUnused }
