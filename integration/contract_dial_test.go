package integration

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func connOutlivesTheDialContext(t *testing.T, n way) {
	l := n.Listener(t)
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	dialed, err := n.Dial(ctx, "tcp", l.Addr().String())
	cancel()
	client := n.Adopt(t, dialed, err)
	accepted, err := l.Accept()
	server := n.Adopt(t, accepted, err)

	time.Sleep(20 * time.Millisecond) // Anything tied to the context ends meanwhile.
	requireHealthy(t, n, client, server)
}

// addressForm is one way to name a listener, and one way to name it in a dial.
type addressForm struct{ network, listenHost, dialHost string }

// connect returns the ends of a connection made in this form. Each is closed
// when the test ends.
func (f addressForm) connect(t *testing.T, n way) (client, server net.Conn, err error) {
	t.Helper()
	l, err := n.Listen(f.network, net.JoinHostPort(f.listenHost, "0"))
	if err != nil {
		return nil, nil, err
	}
	defer l.Close()
	port := strconv.Itoa(int(addrPortOf(t, l.Addr().String()).Port()))
	if client, err = n.Dial(t.Context(), f.network, net.JoinHostPort(f.dialHost, port)); err != nil {
		return nil, nil, err
	}
	t.Cleanup(func() { _ = client.Close() })
	server, err = l.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	return client, server, nil
}

func addressFormsWorkAsInPackageNet(t *testing.T, n way) {
	host := n.Host.String()
	for _, form := range []addressForm{
		{"tcp", "", host},
		{"tcp4", "", host},
		{"tcp", "0.0.0.0", host},
		{"tcp", "::", host},
		{"tcp", host, "::ffff:" + host},
		{"tcp", "", ""},
		{"tcp4", "127.0.0.1", "0.0.0.0"},
		{"tcp", "localhost", "localhost"},
		// Where localhost has two addresses, one of them refuses each of these.
		{"tcp", "127.0.0.1", "localhost"},
		{"tcp", "::1", "localhost"},
		{"tcp", "", "::1"},
		{"tcp6", "", "::1"},
		{"tcp6", "::1", "::1%lo"},
		{"tcp6", "", "127.0.0.1"},
	} {
		t.Run(fmt.Sprintf("%s,%s,%s", form.network, form.listenHost, form.dialHost), func(t *testing.T) {
			wantClient, wantServer, wantErr := form.connect(t, wayOf(testnet.Plain()))
			client, server, err := form.connect(t, n)
			if wantErr != nil {
				require.Error(t, err, "package net says: %v", wantErr)
				return
			}
			require.NoError(t, err)
			exchange(t, client, server)

			hostOf := func(a net.Addr) string { return addrPortOf(t, a.String()).Addr().String() }
			assert.Equal(t, hostOf(wantClient.RemoteAddr()), hostOf(client.RemoteAddr()))
			assert.Equal(t, hostOf(wantServer.RemoteAddr()), hostOf(server.RemoteAddr()))
			if n.stage == notYetBusy {
				return // its link may be coming just now
			}
			assert.Equal(t, n.TransportOf(client), n.TransportOf(server))
			// RDMA need not reach a local address other than the device's own.
			if n.Transport != rdmanet.RDMA || hostOf(client.RemoteAddr()) == host {
				n.RequireTransport(t, client, server)
			}
		})
	}
}

// requireSameError requires the same text, the same types all the way down, and
// the same answers to what programs ask of an error.
func requireSameError(t *testing.T, want, got error) {
	t.Helper()
	require.Error(t, want)
	require.EqualError(t, got, want.Error())
	for _, target := range []error{context.Canceled, context.DeadlineExceeded, os.ErrDeadlineExceeded} {
		assert.Equal(t, errors.Is(want, target), errors.Is(got, target), "is %q %q?", got, target)
	}
	assert.Equal(t, os.IsTimeout(want), os.IsTimeout(got), "is %q a timeout?", got)
	for ; want != nil; want, got = errors.Unwrap(want), errors.Unwrap(got) {
		require.IsType(t, want, got) //nolint:testifylint // The outermost type must match.
	}
}

func requireSameDialError(ctx context.Context, t *testing.T, n way, network, address string) {
	t.Helper()
	_, want := new(net.Dialer).DialContext(ctx, network, address)
	c, got := n.Dial(ctx, network, address)
	requireSameError(t, want, got)
	assert.Equal(t, net.Conn(nil), c)
}

func requireSameListenError(t *testing.T, n way, network, address string) {
	t.Helper()
	_, want := net.Listen(network, address)
	l, got := n.Listen(network, address)
	requireSameError(t, want, got)
	assert.Equal(t, net.Listener(nil), l)
}

func wrongAddressesFailAsInPackageNet(t *testing.T, n way) {
	// None of these asks a name server.
	for _, wrong := range []struct{ network, address string }{
		{"tcp", "127.0.0.1"},
		{"tcp", "127.0.0.1:65536"},
		{"tcp", "127.0.0.1:-1"},
		{"tcp", "127.0.0.1:no-such-service"},
		{"tcp", "::1:80"},
		{"tcp", "[::1:80"},
		{"tcp4", "[::1]:80"},
		{"tcp6", "127.0.0.1:80"},
		{"tcp5", "127.0.0.1:80"},
		{"", "127.0.0.1:80"},
		{"unix", filepath.Join(t.TempDir(), "missing", "socket")},
	} {
		requireSameDialError(t.Context(), t, n, wrong.network, wrong.address)
		requireSameListenError(t, n, wrong.network, wrong.address)
	}
	requireSameDialError(t.Context(), t, n, "tcp", "")
}

func refusedDialFailsAsInPackageNet(t *testing.T, n way) {
	l := n.Listener(t)
	require.NoError(t, l.Close())
	requireSameDialError(t.Context(), t, n, "tcp", l.Addr().String())
}

func endedContextFailsAsInPackageNet(t *testing.T, n way) {
	address := n.Listener(t).Addr().String()
	expired, cancel := context.WithDeadline(t.Context(), longAgo)
	defer cancel()
	requireSameDialError(expired, t, n, "tcp", address)

	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	requireSameDialError(canceled, t, n, "tcp", address)
}

func portInUseFailsAsInPackageNet(t *testing.T, n way) {
	l := n.Listener(t)
	requireSameListenError(t, n, "tcp", l.Addr().String())
	client, server := n.Connect(t, l)
	requireHealthy(t, n, client, server)
}
