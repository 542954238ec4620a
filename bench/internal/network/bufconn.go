package network

import (
	"net"

	"google.golang.org/grpc/test/bufconn"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/rdmanet"
)

// Ceiling names grpc's bufconn, a buffer and a mutex with both ends in one process. Under
// gRPC or HTTP it shows about what a transport that costs nothing would give.
const Ceiling trial.ContenderName = "bufconn"

// Bufconn is the ceiling for messages of a size. Its buffers are small, because they are on Go's
// heap, where large ones would make the collector run less often than for the other contenders.
func Bufconn(size settings.Size) Network {
	l := bufconn.Listen(int(max(16*settings.KiB, 2*size)))
	return Network{
		Name: Ceiling, OneProcess: true,
		Suits:  func(r trial.Route) bool { return !r.Remote && r.Transport == rdmanet.SharedMemory },
		Listen: func(trial.Setup, func(error)) (net.Listener, error) { return l, nil },
		Dial:   func(trial.Setup, trial.Address) (net.Conn, error) { return l.Dial() },
		Audit:  func(trial.Setup) (trial.Label, error) { return trial.OneProcess, nil },
	}
}
