package integration

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestSilentPeer(t *testing.T) {
	t.Run("net", func(t *testing.T) { loopbackRoute(testnet.Plain()).run(t, closeDoesNotWaitForAFrozenPeer) })
	t.Run("tcp", func(t *testing.T) { loopbackRoute(testnet.TCP()).run(t, timedOutDialFailsAsInPackageNet) })
	t.Run("shm", func(t *testing.T) { loopbackRoute(testnet.SharedMemory(t)).run(t, silences...) })
}

func TestRDMASilentPeer(t *testing.T) {
	rdmaRoute(t).run(t, silences...)
}

var silences = []scenario{closeDoesNotWaitForAFrozenPeer, setupHasATimeLimitOfItsOwn, timedOutDialFailsAsInPackageNet}

// freeze stops every thread of the server. Its kernel goes on answering.
func (s *remote) freeze(t *testing.T) {
	t.Helper()
	s.Signal(syscall.SIGSTOP)
	s.route.peer.Run(t, fmt.Sprintf(
		"while grep -h ^State: /proc/%d/task/*/status | grep -qv stopped; do sleep 0.01; done", s.Pid()))
}

func closeDoesNotWaitForAFrozenPeer(t *testing.T, r route) {
	server := r.serve(t, serveEcho)
	c := server.dial(t)
	require.NoError(t, duplex(c, greeting, greeting))
	server.freeze(t)
	saturate(t, c)
	require.NoError(t, await(t, start(c.Close)))
}

func TestStoppedProcess(t *testing.T) {
	loopbackRoute(testnet.SharedMemory(t)).run(t, stoppedProcessBlamesNobody)
}

func TestRDMAStoppedProcess(t *testing.T) { rdmaRoute(t).run(t, stoppedProcessBlamesNobody) }

func stoppedProcessBlamesNobody(t *testing.T, r route) {
	r.Name = hasty + r.Name
	server := r.serve(t, serveEcho)
	c := server.dial(t)
	head, rest := testnet.Payload{Seed: 50, Size: 100 * kib}, testnet.Payload{Seed: 51, Size: 4 * mib}
	sent := start(func() error { return errors.Join(head.Send(c), rest.Send(c)) })
	require.NoError(t, head.Verify(c))
	server.freeze(t) // in the middle of its writes
	time.Sleep(hastyStall * 5 / 4)
	server.Signal(syscall.SIGCONT)
	require.NoError(t, errors.Join(rest.Verify(c), await(t, sent)))
	server.requireOneConn(t)
	assert.Zero(t, rdmanet.Inspect(c).Returns)
}

// The probe dials without a deadline, as net/http does.
func setupHasATimeLimitOfItsOwn(t *testing.T, r route) {
	server := r.serve(t, serveEcho)
	server.freeze(t)
	probe := r.probe(t, 200*time.Millisecond)
	probe.Send(t, server.address)
	assert.Equal(t, "tcp no-answer waited=true", probe.Line(t))

	// The stream is whole, whether or not the call is answered in the end.
	server.Signal(syscall.SIGCONT)
	require.Equal(t, "echoed", probe.Line(t))
}

// dropEverything makes a socket ignore the packets sent to it, like a port behind
// a firewall.
func dropEverything(_, _ string, raw syscall.RawConn) error {
	var err error
	controlErr := raw.Control(func(fd uintptr) {
		err = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER,
			&unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}})
	})
	return errors.Join(controlErr, err)
}

func timedOutDialFailsAsInPackageNet(t *testing.T, r route) {
	plain := net.ListenConfig{Control: dropEverything}
	plain.SetMultipathTCP(false) // Its sockets take no filter.
	// With its doors open, this listener lets a dial get as far as the TCP connect.
	withDoors := rdmanet.ListenConfig{Net: plain, Config: testnet.Config(r.Transport)}
	patience := 100 * time.Millisecond
	if lab.Emulated() {
		patience *= 10
	}

	for _, listen := range []func(context.Context, string, string) (net.Listener, error){plain.Listen, withDoors.Listen} {
		l, err := listen(t.Context(), "tcp", netip.AddrPortFrom(r.Host, 0).String())
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, l.Close()) })
		address := l.Addr().String()
		_, want := net.DialTimeout("tcp", address, 10*time.Millisecond)
		require.True(t, os.IsTimeout(want), "package net says: %v", want)

		ctx, cancel := context.WithTimeout(t.Context(), patience)
		_, byContext := r.Dial(ctx, "tcp", address)
		cancel()
		dialer := rdmanet.Dialer{Net: net.Dialer{Timeout: patience}, Config: withDoors.Config}
		_, byTimeout := dialer.Dial("tcp", address)
		for _, got := range []error{byContext, byTimeout} {
			require.EqualError(t, got, want.Error())
			assert.True(t, requireOpError(t, got, "dial").Timeout())
		}
	}
}

func TestRDMADeadHostIsNoticedAndHoldsUpNoClose(t *testing.T) {
	leak.Check(t)
	here, peer := lab.Guests(t)
	server := route{testnet.RDMA(t), here, peer}.serve(t, serveEcho)
	idle, busy := server.dial(t), server.dial(t)
	require.NoError(t, idle.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 2}))
	require.NoError(t, errors.Join(duplex(idle, greeting, greeting), duplex(busy, greeting, greeting)))

	peer.CutAll(t)
	saturate(t, busy)
	require.NoError(t, await(t, start(busy.Close)))

	err := await(t, start(func() error { return readByte(idle) }))
	_ = requireOpError(t, err, "read")
	require.True(t, errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.ECONNRESET), "got %v", err)
	require.NoError(t, await(t, start(idle.Close)))
}
