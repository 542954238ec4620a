//go:build !linux

package shm

import (
	"context"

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
