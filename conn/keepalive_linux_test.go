package conn_test

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

var (
	probing = sock.KeepAlive{On: true, Idle: 10 * time.Second, Interval: 10 * time.Second, Count: 127}
	off     = net.KeepAliveConfig{Idle: time.Minute, Interval: time.Second, Count: 3}
	hours   = net.KeepAliveConfig{Enable: true, Idle: 2 * time.Hour, Interval: 75 * time.Second, Count: 4}
)

func asSet(c net.KeepAliveConfig) sock.KeepAlive {
	return sock.KeepAlive{On: c.Enable, Idle: c.Idle, Interval: c.Interval, Count: c.Count}
}

func keepAliveOf(t *testing.T, c *conn.Conn) sock.KeepAlive {
	t.Helper()
	k, err := sock.KeepAliveOf(c.Lifeline())
	require.NoError(t, err)
	return k
}

func onSocket(t *testing.T, c *conn.Conn, f func(fd int) error) {
	t.Helper()
	raw, err := c.Lifeline().SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { err = f(int(fd)) }))
	require.NoError(t, err)
}

func transfer(t *testing.T, from, to *conn.Conn) {
	t.Helper()
	p := testnet.Payload{Seed: 2, Size: 100}
	require.NoError(t, errors.Join(p.Send(from), p.Verify(to)))
}

// checked is a pair of ends that the test checks in place of the timer. The first check,
// which passes them over, has been made.
type checked struct {
	a, b   *conn.Conn
	checks [2]func()
}

func checkedPair(t *testing.T, n testnet.Network, config net.KeepAliveConfig) checked {
	t.Helper()
	leak.Check(t)
	a, b := pair(t, n)
	p := checked{a, b, [2]func(){a.CheckByHand(), b.CheckByHand()}}
	require.NoError(t, errors.Join(a.SetKeepAliveConfig(config), b.SetKeepAliveConfig(config)))
	p.check(1)
	p.require(t, asSet(config))
	return p
}

func (p checked) check(times int) {
	for range times {
		p.checks[0]()
		p.checks[1]()
	}
}

func (p checked) require(t *testing.T, want sock.KeepAlive) {
	t.Helper()
	require.Equal(t, want, keepAliveOf(t, p.a), "the dialer")
	require.Equal(t, want, keepAliveOf(t, p.b), "the acceptor")
}

func TestBusyStreamsAreProbedUntilTheyAreIdle(t *testing.T) {
	networks := map[string]func(*testing.T) testnet.Network{
		"shm": sharedMemory, "sim": func(t *testing.T) testnet.Network { return testnet.Sim(t, 1) },
	}
	for network, n := range networks {
		for name, config := range map[string]net.KeepAliveConfig{
			"off": off, "hours": hours, "a long interval": {Enable: true, Idle: time.Second, Interval: time.Hour, Count: 2},
		} {
			t.Run(network+"/"+name, func(t *testing.T) {
				p := checkedPair(t, n(t), config)
				for _, ends := range [][2]*conn.Conn{{p.a, p.b}, {p.b, p.a}} {
					for range 2 * conn.BusyChecks {
						transfer(t, ends[0], ends[1])
						p.check(1)
						p.require(t, probing)
					}
					p.check(conn.BusyChecks - 1)
					p.require(t, probing)
					p.check(1)
					p.require(t, asSet(config))
				}
			})
		}
	}
}

func TestFrequentKeepAliveIsLeftAlone(t *testing.T) {
	config := net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 15 * time.Second, Count: 9}
	p := checkedPair(t, sharedMemory(t), config)
	p.check(1)
	p.require(t, asSet(config))
	require.NoError(t, errors.Join(p.a.SetKeepAlive(false), p.b.SetKeepAlive(false)))
	p.require(t, probing)
}

func TestKeepAliveThatIsSetWhileBusyHoldsAfterwards(t *testing.T) {
	type setter interface {
		SetKeepAlive(on bool) error
		SetKeepAlivePeriod(d time.Duration) error
		SetKeepAliveConfig(config net.KeepAliveConfig) error
	}
	for name, test := range map[string]struct {
		set     func(c setter) error
		refused bool
	}{
		"on":       {set: func(c setter) error { return c.SetKeepAlive(true) }},
		"off":      {set: func(c setter) error { return c.SetKeepAlive(false) }},
		"a period": {set: func(c setter) error { return c.SetKeepAlivePeriod(time.Hour) }},
		"hours":    {set: func(c setter) error { return c.SetKeepAliveConfig(hours) }},
		"a part": {set: func(c setter) error {
			return c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: -1, Interval: 0, Count: -1})
		}},
		"too much": {set: func(c setter) error { return c.SetKeepAlivePeriod(1000 * time.Hour) }, refused: true},
	} {
		t.Run(name, func(t *testing.T) {
			dialed, _ := testnet.Plain().Pair(t)
			require.NoError(t, dialed.SetKeepAliveConfig(off))
			require.Equal(t, test.refused, test.set(dialed) != nil)
			want, err := sock.KeepAliveOf(dialed.(*net.TCPConn))
			require.NoError(t, err)

			p := checkedPair(t, sharedMemory(t), off)
			p.check(1)
			for _, c := range []*conn.Conn{p.a, p.b} {
				require.Equal(t, test.refused, errors.Is(test.set(c), syscall.EINVAL))
			}
			p.require(t, probing)
			p.check(conn.BusyChecks)
			p.require(t, want)
		})
	}
}

func TestProbingEndsWithTheFirstByteAfterAMove(t *testing.T) {
	p := checkedPair(t, sharedMemory(t), off)
	p.check(1)
	p.require(t, probing)
	defer rdmanet.Resume(rdmanet.SharedMemory)
	require.Equal(t, 2, rdmanet.Drain(rdmanet.SharedMemory))
	require.Eventually(t, func() bool { return p.a.Lease() == nil && p.b.Lease() == nil }, testnet.Patience, time.Millisecond)
	p.check(1)
	p.require(t, probing) // the last probe may be long ago
	for range 2 {
		transfer(t, p.a, p.b)
		p.check(1)
		p.require(t, asSet(off))
	}
}

func TestAWriterThatIsHeldUpIsBusy(t *testing.T) {
	p := checkedPair(t, sharedMemory(t), off)
	payload, sent := testnet.Payload{Seed: 3, Size: 64 << 20}, make(chan error, 1)
	go func() { sent <- payload.Send(p.a) }()
	require.Eventually(t, func() bool {
		p.check(2 * conn.BusyChecks)
		return p.a.WriterIsParked() && keepAliveOf(t, p.a) == probing
	}, testnet.Patience, time.Millisecond)
	require.NoError(t, p.a.Close())
	assert.ErrorIs(t, <-sent, net.ErrClosed)
}

// The kernel would otherwise end the connection for one lost probe.
func TestUserTimeoutAllowsForTheProbePeriod(t *testing.T) {
	p := checkedPair(t, sharedMemory(t), off)
	onSocket(t, p.a, func(fd int) error { return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 20_000) })
	p.check(1)
	assert.Equal(t, 50*time.Second, keepAliveOf(t, p.a).UserTimeout)
	p.check(conn.BusyChecks)
	assert.Equal(t, 20*time.Second, keepAliveOf(t, p.a).UserTimeout)
}

func TestUnansweredProbesDoNotCountAgainstTheProgram(t *testing.T) {
	p := checkedPair(t, sharedMemory(t), hours)
	p.check(1)
	onSocket(t, p.b, func(fd int) error {
		dropAll := &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
		return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: dropAll})
	})
	hurried := probing
	hurried.Idle, hurried.Interval = time.Second, time.Second
	sock.SetKeepAlive(p.a.Lifeline(), hurried)
	unanswered := func() bool { _, unanswered := sock.Unanswered(p.a.Lifeline()); return unanswered }
	require.Eventually(t, unanswered, testnet.Patience, time.Millisecond)
	p.check(2 * conn.BusyChecks)
	require.Equal(t, hurried, keepAliveOf(t, p.a))

	onSocket(t, p.b, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0) })
	require.Eventually(t, func() bool { return !unanswered() }, testnet.Patience, time.Millisecond)
	p.check(1)
	p.require(t, asSet(hours))
}

func TestTheTimerFindsBusyStreamsAndEndsWithThem(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, sharedMemory(t))
	require.NoError(t, errors.Join(a.SetKeepAlive(false), b.SetKeepAliveConfig(hours)))
	require.Eventually(t, func() bool {
		return keepAliveOf(t, a) == probing && keepAliveOf(t, b) == probing
	}, 20*time.Second, 10*time.Millisecond)
	require.True(t, conn.KeepAliveTimerIsSet())
	require.NoError(t, errors.Join(a.Close(), b.Close()))
	assert.Eventually(t, func() bool { return !conn.KeepAliveTimerIsSet() }, 3*time.Second, time.Millisecond)
}
