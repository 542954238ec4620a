package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/bench/internal/trial"
)

// DefaultPort is where "bench serve" listens unless it is given a port.
const DefaultPort = "18620"

const (
	// patience is how long the two hosts wait for each other outside a trial.
	patience   = 10 * time.Second
	retryPause = 100 * time.Millisecond
)

// Remote is a machine that runs "bench serve".
type Remote struct{ address netip.AddrPort }

// Reach finds the machine at host[:port], and gives its server a moment to start.
func Reach(ctx context.Context, address string) (Remote, error) {
	dialer := net.Dialer{Timeout: patience}
	for start := time.Now(); ; time.Sleep(retryPause) {
		c, err := dialer.DialContext(ctx, "tcp", withPort(address))
		if errors.Is(err, syscall.ECONNREFUSED) && time.Since(start) < patience {
			continue
		}
		if err != nil {
			return Remote{}, fmt.Errorf("want a host[:port] that runs \"bench serve\": %w", err)
		}
		return Remote{c.RemoteAddr().(*net.TCPAddr).AddrPort()}, c.Close()
	}
}

// Addr returns the machine's address.
func (r Remote) Addr() netip.Addr { return r.address.Addr().Unmap() }

// Start implements Host. The other side takes the condition from the job.
func (r Remote) Start(ctx context.Context, _ trial.Condition) (io.ReadWriteCloser, error) {
	dialer := net.Dialer{Timeout: patience}
	c, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, r.address)
	if err != nil {
		return nil, err
	}
	return session{c, context.AfterFunc(ctx, func() { c.Close() })}, nil
}

// session is the link to a worker on another host.
type session struct {
	*net.TCPConn
	unwatch func() bool
}

// Close waits until the worker has gone, so that it cannot disturb the next trial.
func (s session) Close() error {
	defer s.unwatch()
	if s.CloseWrite() == nil && s.SetReadDeadline(time.Now().Add(patience)) == nil {
		_, _ = io.Copy(io.Discard, s.TCPConn)
	}
	return s.TCPConn.Close()
}

func withPort(address string) string {
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address
	}
	return net.JoinHostPort(strings.Trim(address, "[]"), DefaultPort)
}
