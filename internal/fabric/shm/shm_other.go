//go:build !linux

package shm

import (
	"context"
	"runtime"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
)

var errUnsupported = reason.New(reason.Unsupported, "this is "+runtime.GOOS)

// Knock implements [fabric.Fabric].
func (Fabric) Knock(context.Context, fabric.Target, *settings.Settings) (fabric.Session, error) {
	return nil, errUnsupported
}

// Open implements [fabric.Fabric].
func (Fabric) Open(fabric.Binding, *settings.Settings) (fabric.Door, error) {
	return nil, errUnsupported
}
