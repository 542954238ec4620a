package schedule

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/fallback"
	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/listener"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/ringbuf"
)

// host is one side of a schedule.
type host struct {
	device *sim.Device
	fabric *rc.Fabric
	ledger ledger.Ledger
	conn   rdmanet.Conn
}

// world is two hosts on a network of their own.
type world struct {
	random   *rand.Rand
	network  *sim.Network
	settings *settings.Settings
	hosts    [2]host // the dialer's, the listener's
	lifeline syscall.RawConn
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func newWorld(seed uint64) *world {
	r := rand.New(rand.NewPCG(seed, 0))
	w := &world{random: r, network: sim.New(sim.Seeded(seed)), settings: testnet.SimSettings()}
	w.settings.RingSize = pick[settings.Size](r, 64, 256, 4*settings.KiB, 32*settings.KiB)
	w.settings.Spin = pick(r, 0, 20*time.Microsecond)
	w.settings.SetupTimeout, w.settings.StallTimeout = 300*time.Millisecond, 70*time.Millisecond
	for i := range w.hosts {
		h := &w.hosts[i]
		h.device = w.network.NewDevice()
		h.fabric = testnet.SimTransport(h.device)
		h.fabric.Queues = pick(r, rc.Depth{}, rc.Depth{Send: 1, Receive: ringbuf.MinReceives}, rc.Depth{Send: 4, Receive: 9})
	}
	return w
}

// connect must succeed whatever happens to the link.
func (w *world) connect() error {
	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return err
	}
	client, server := &w.hosts[0], &w.hosts[1]
	l := listener.New(tcp, listener.Config{Fabrics: []fabric.Fabric{server.fabric}, Settings: w.settings, Ledger: &server.ledger})
	defer l.Close()
	base := &net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error { w.lifeline = raw; return nil }}
	dialer := fallback.Dialer{Fabrics: []fabric.Fabric{client.fabric}, Ledger: &client.ledger}
	dialed, err := dialer.Dial(context.Background(), base, w.settings, "tcp", l.Addr().String())
	if err != nil {
		return err
	}
	client.conn = dialed.(rdmanet.Conn)

	// A dialer that had to start again may have left a connection, reset and empty.
	_ = l.SetDeadline(time.Now().Add(testnet.Patience))
	for server.conn == nil {
		accepted, err := l.Accept()
		if err != nil {
			return err
		}
		if accepted.RemoteAddr().String() == dialed.LocalAddr().String() {
			server.conn = accepted.(rdmanet.Conn)
			break
		}
		_ = accepted.SetDeadline(time.Now().Add(testnet.Patience))
		n, err := accepted.Read(make([]byte, 1))
		_ = accepted.Close()
		if n > 0 || !errors.Is(err, syscall.ECONNRESET) {
			return fmt.Errorf("an abandoned connection gave %d bytes and %w", n, err)
		}
	}
	deadline := time.Now().Add(testnet.Patience)
	return errors.Join(client.conn.SetDeadline(deadline), server.conn.SetDeadline(deadline))
}

// cutLifeline resets the TCP connection under both sides.
func (w *world) cutLifeline() {
	_ = w.lifeline.Control(func(fd uintptr) {
		unspecified := unix.RawSockaddrAny{}
		_, _, _ = unix.Syscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&unspecified)), unsafe.Sizeof(unspecified.Addr))
	})
}

func (h *host) beganOnRDMA() bool { return h.ledger.Totals().Transports[transport.RDMA].Opened > 0 }

func (h *host) moved() bool { return len(h.ledger.Totals().Moves) > 0 }

// close reports misuse of the devices, and whatever is left on them or pinned.
func (w *world) close() error {
	for i := range w.hosts {
		if c := w.hosts[i].conn; c != nil {
			_ = c.Close()
		}
	}
	err := w.network.Close()
	deadline := time.Now().Add(testnet.Patience)
	for i := range w.hosts {
		for used, _ := w.hosts[i].fabric.Budget.Usage(); used != 0; used, _ = w.hosts[i].fabric.Budget.Usage() {
			if time.Now().After(deadline) {
				return errors.Join(err, fmt.Errorf("%v stays pinned", used))
			}
			time.Sleep(time.Millisecond)
		}
	}
	return err
}
