package network

import (
	"errors"
	"net"
	"sync"
	"time"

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
		Listen: func(trial.Setup, func(error)) (net.Listener, error) { return steadyListener{l}, nil },
		Dial:   func(trial.Setup, trial.Address) (net.Conn, error) { return l.Dial() },
		Audit:  func(trial.Setup) (trial.Label, error) { return trial.OneProcess, nil },
	}
}

type steadyListener struct{ net.Listener }

func (l steadyListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &steadyConn{Conn: c}, nil
}

// steadyConn passes over the timeout of a deadline that has been replaced. bufconn's timer can
// still deliver one, and net/http's server sets and clears a deadline for each request.
type steadyConn struct {
	net.Conn
	mu       sync.Mutex
	deadline time.Time
}

func (c *steadyConn) SetReadDeadline(t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.deadline = t
	return c.Conn.SetReadDeadline(t)
}

func (c *steadyConn) Read(p []byte) (int, error) {
	for {
		n, err := c.Conn.Read(p)
		if err == nil || !isTimeout(err) || !c.renewDeadline() {
			return n, err
		}
	}
}

func isTimeout(err error) bool {
	var e net.Error
	return errors.As(err, &e) && e.Timeout()
}

// renewDeadline sets the deadline again unless it has passed, and reports whether it has done so.
func (c *steadyConn) renewDeadline() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return (c.deadline.IsZero() || time.Until(c.deadline) > 0) && c.Conn.SetReadDeadline(c.deadline) == nil
}
