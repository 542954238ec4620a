package shm

import (
	"syscall"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/settings"
)

// CheckDial implements [fabric.Fabric]. Shared memory never leaves the host, so
// no route binds it.
func (Fabric) CheckDial(_ syscall.RawConn, t fabric.Target, _ *settings.Settings) (fabric.Target, error) {
	return t, nil
}
