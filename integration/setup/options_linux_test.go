package setup

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/rdmanet"
)

type control = func(network, address string, raw syscall.RawConn) error

func setting(set func(fd int) error) control {
	return func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = set(int(fd)) })
		return cmp.Or(controlErr, err)
	}
}

func switchOn(level, name int) control {
	return setting(func(fd int) error { return unix.SetsockoptInt(fd, level, name, 1) })
}

var bindToLoopback = setting(func(fd int) error { return unix.BindToDevice(fd, "lo") })

func TestListenerThatIsBoundToADeviceHasNoDoor(t *testing.T) {
	r := shmRig(t)
	r.listenWith(&net.ListenConfig{Control: bindToLoopback})
	client, server := r.requireStaysOnTCP(r.dial(r.address()), r.accept())
	assert.Equal(t, rdmanet.ReasonPlainPeer, client.Code)
	assert.Equal(t, rdmanet.ReasonSocketOption, server.Code)
	assert.ErrorContains(t, server.Reason, "SO_BINDTODEVICE")
}

func TestDialerThatIsBoundToADeviceCallsNoDoor(t *testing.T) {
	r := shmRig(t)
	r.base.Control = bindToLoopback
	r.listen()
	client, _ := r.requireStaysOnTCP(r.dial(r.address()), r.accept())
	assert.Equal(t, rdmanet.ReasonSocketOption, client.Code)
	assert.ErrorContains(t, client.Reason, "SO_BINDTODEVICE")
	assert.Zero(t, r.client.dials.Load())
}

func TestBindInControlIsHonoured(t *testing.T) {
	for name, option := range map[string]control{
		"with a port": setting(func(fd int) error { return unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 2}}) }),
		"without one": setting(func(fd int) error {
			return cmp.Or(unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1),
				unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 2}}))
		}),
	} {
		t.Run(name, func(t *testing.T) {
			r := shmRig(t)
			r.base.Control = option
			r.listen()
			r.requireAccelerated()
		})
	}
}

func TestHarmlessOptionsAreHonoured(t *testing.T) {
	r := shmRig(t)
	r.base.Control = switchOn(unix.SOL_SOCKET, unix.SO_REUSEADDR)
	r.base.SetMultipathTCP(true)
	r.listenWith(&net.ListenConfig{Control: switchOn(unix.IPPROTO_TCP, unix.TCP_FASTOPEN)})
	r.requireAccelerated()
}

func TestControlErrorFailsTheDial(t *testing.T) {
	r := shmRig(t)
	r.base.Control = setting(func(int) error { return errInjected })
	r.listen()
	_, err := r.dialer.Dial(t.Context(), &r.base, r.client.settings, "tcp", r.listener.Addr().String())
	require.ErrorIs(t, err, errInjected)
	assert.Zero(t, r.client.dials.Load())
}

func TestLocalAddrIsHonoured(t *testing.T) {
	r := shmRig(t)
	r.listen()
	source := &net.TCPAddr{IP: net.IPv4(127, 0, 0, 9)}
	r.base.LocalAddr = source
	c := r.dial(r.listener.Addr().String())
	client, _ := r.requireWorks(c)
	assert.Equal(t, rdmanet.SharedMemory, client.Transport, client.Reason)
	assert.Equal(t, "127.0.0.9", sock.Ends(c).Local.Addr().String())

	plain, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer plain.Close()
	c = r.dial(plain.Addr().String())
	assert.Equal(t, "127.0.0.9", sock.Ends(c).Local.Addr().String())

	r.base.LocalAddr = c.LocalAddr() // which is taken
	_, want := r.base.Dial("tcp", r.listener.Addr().String())
	_, got := r.dialer.Dial(t.Context(), &r.base, r.client.settings, "tcp", r.listener.Addr().String())
	require.ErrorIs(t, want, syscall.EADDRINUSE)
	require.EqualError(t, got, want.Error())
}

// dialEmptyHost dials a wildcard listener's bare port from an address of its own,
// which is then where the kernel connects.
func (r *rig) dialEmptyHost() net.Conn {
	r.listenAt(new(net.ListenConfig), ":0")
	r.base.LocalAddr = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 9)}
	return r.dial(fmt.Sprint(":", sock.AddrPort(r.listener.Addr()).Port()))
}

func TestLocalAddrWorksWithAnEmptyHost(t *testing.T) {
	r := shmRig(t)
	c := r.dialEmptyHost()
	client, _ := r.requireWorks(c)
	assert.Equal(t, rdmanet.SharedMemory, client.Transport, client.Reason)
	assert.Equal(t, "127.0.0.9", sock.Ends(c).Remote.Addr().String())
}

// Close resets a connection whose linger time is zero, so the option is seen at the peer.
func TestLingerOptionIsLeftAsItWas(t *testing.T) {
	for name, want := range map[string]error{"default": io.EOF, "set by Control": syscall.ECONNRESET} {
		t.Run(name, func(t *testing.T) {
			r := shmRig(t)
			r.server.verify = func() error { return errInjected }
			if name != "default" {
				r.base.Control = setting(func(fd int) error {
					return unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
				})
			}
			dialed, accepted := r.dialEmptyHost(), r.accept()
			assert.Equal(t, rdmanet.ReasonSetupFailed, rdmanet.Inspect(dialed).Code)
			require.NoError(t, dialed.Close())
			_, err := accepted.Read(make([]byte, 1))
			require.ErrorIs(t, err, want)
		})
	}
}
