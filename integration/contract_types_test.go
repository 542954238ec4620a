package integration

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// A program that asserts *net.TCPConn can assert rdmanet.Conn instead.
var _ rdmanet.Conn = (*net.TCPConn)(nil)

func addressesAreTCPAddrs(t *testing.T, n way) {
	l := n.Listener(t)
	client, server := n.Connect(t, l)
	for _, address := range []net.Addr{l.Addr(), client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr()} {
		require.IsType(t, &net.TCPAddr{}, address)
	}
	assert.Equal(t, l.Addr().String(), client.RemoteAddr().String())
	assert.Equal(t, l.Addr().String(), server.LocalAddr().String())
	assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())

	require.NoError(t, client.Close())
	assert.Equal(t, l.Addr().String(), client.RemoteAddr().String(), "after Close")
}

func lifelineIsOutOfReach(t *testing.T, n way) {
	client, server := pair(t, n)
	for _, c := range []net.Conn{client, server} {
		// Package os would send files to the descriptor that it finds by this method.
		_, exposes := reflect.TypeOf(rawOf(t, c)).MethodByName("PollFD")
		assert.False(t, exposes, "the RawConn of %T has PollFD", c)
		assert.NotImplements(t, (*interface{ File() (*os.File, error) })(nil), c)
		// Embedding would also promote the unexported method behind net.Buffers.
		_, embeds := reflect.Indirect(reflect.ValueOf(c)).Type().FieldByName("TCPConn")
		assert.False(t, embeds, "%T embeds a TCPConn", c)
	}
}

func filesAndBuffersReachTheStream(t *testing.T, n way) {
	client, server := pair(t, n)
	payload := testnet.Payload{Seed: 3, Size: mib + 17}
	data := payload.Bytes()
	const inFile = 700 * kib
	file, err := os.Open(writeFile(t, data[:inFile]))
	require.NoError(t, err)
	defer file.Close()

	received := start(func() error { return payload.Verify(server) })
	copied, err := io.Copy(client, file)
	require.NoError(t, err)
	assert.EqualValues(t, inFile, copied)
	buffers := net.Buffers(slices.Collect(slices.Chunk(data[inFile:], 9001)))
	copied, err = buffers.WriteTo(client)
	require.NoError(t, err)
	assert.EqualValues(t, payload.Size-inFile, copied)

	require.NoError(t, await(t, received))
	requireHealthy(t, n, client, server)
}

// writeFile returns the path of a temporary file that holds data.
func writeFile(t *testing.T, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "payload")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	return path
}

// A program that asserts the wrong type must fail before a converted peer has come.
func plainPeerGivesTheSameType(t *testing.T, n way) {
	usual, _ := pair(t, n)
	for _, mixed := range []way{withPlainServer(n.Network), withPlainClient(n.Network)} {
		client, server := pair(t, mixed)
		ours := client
		if rdmanet.Inspect(client).Code == rdmanet.ReasonUnmanaged {
			ours = server
		}
		assert.IsType(t, usual, ours)
		exchange(t, client, server)
	}
}

func socketOptionsAreAccepted(t *testing.T, n way) {
	client, server := pair(t, n)
	for _, c := range []rdmanet.Conn{client, server} {
		require.NoError(t, errors.Join(
			c.SetKeepAlive(true),
			c.SetKeepAlivePeriod(time.Minute),
			c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Minute, Interval: time.Second, Count: 3}),
			c.SetNoDelay(false),
			c.SetLinger(5),
			c.SetReadBuffer(128*kib),
			c.SetWriteBuffer(128*kib),
		))
	}
	requireHealthy(t, n, client, server)
}

func hasTheMethodsOfTCPsTypes(t *testing.T, n way) {
	l := n.Listener(t)
	client, _ := n.Connect(t, l)
	for ours, tcps := range map[reflect.Type]reflect.Type{
		reflect.TypeOf(client): reflect.TypeFor[*net.TCPConn](),
		reflect.TypeOf(l):      reflect.TypeFor[*net.TCPListener](),
	} {
		for i := range tcps.NumMethod() {
			name := tcps.Method(i).Name
			_, has := ours.MethodByName(name)
			assert.True(t, has || name == "File" || name == "AcceptTCP", "%v has no %s", ours, name)
		}
	}
	multipath, err := client.(interface{ MultipathTCP() (bool, error) }).MultipathTCP()
	require.NoError(t, err)
	assert.False(t, multipath, "a dial does not ask for it")

	socket, err := l.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	control := func() error { return socket.Control(func(uintptr) {}) }
	require.NoError(t, errors.Join(control(), l.Close()))
	require.ErrorIs(t, control(), net.ErrClosed)
}

func isNotMistakenForTLS(t *testing.T, n way) {
	client, server := pair(t, n)
	for _, c := range []net.Conn{client, server} {
		_, has := reflect.TypeOf(c).MethodByName("ConnectionState")
		assert.False(t, has, "%T has ConnectionState", c)
	}
}

func closeWriteEndsOneDirection(t *testing.T, n way) {
	client, server := pair(t, n)
	request, response := testnet.Payload{Seed: 4, Size: 20 * kib}, testnet.Payload{Seed: 5, Size: 2 * mib}
	require.NoError(t, request.Send(client))
	require.NoError(t, client.CloseWrite())
	require.NoError(t, request.VerifyAll(server))
	require.ErrorIs(t, requireOpError(t, write(client, []byte("late")), "write"), syscall.EPIPE)

	sent := start(func() error { return response.Send(server) })
	require.NoError(t, response.Verify(client))
	require.NoError(t, await(t, sent))
	n.RequireTransport(t, client, server)
	require.NoError(t, server.CloseWrite())
	assert.Same(t, io.EOF, readByte(client))
}

func closeReadEndsReading(t *testing.T, n way) {
	client, server := pair(t, n)
	reading := start(func() error { return readByte(client) })
	requireBlocked(t, reading)
	require.NoError(t, client.CloseRead())
	assert.Same(t, io.EOF, await(t, reading))
	assert.Same(t, io.EOF, readByte(client))

	payload := testnet.Payload{Seed: 6, Size: 20 * kib}
	require.NoError(t, payload.Send(client))
	require.NoError(t, payload.Verify(server))
}

func readFromAndWriteToCopyEverything(t *testing.T, n way) {
	client, server := pair(t, n)
	payload := testnet.Payload{Seed: 7, Size: 2*mib + 5}
	var got bytes.Buffer
	var written int64
	copied := start(func() (err error) {
		written, err = server.WriteTo(&got)
		return err
	})

	// The source hands over its last bytes together with an error.
	errSource := errors.New("the source failed")
	source := iotest.DataErrReader(io.MultiReader(bytes.NewReader(payload.Bytes()), iotest.ErrReader(errSource)))
	read, err := client.ReadFrom(source)
	require.ErrorIs(t, err, errSource)
	assert.EqualValues(t, payload.Size, read)
	require.NoError(t, client.CloseWrite())

	require.NoError(t, await(t, copied))
	assert.EqualValues(t, payload.Size, written)
	require.NoError(t, payload.VerifyAll(&got))
	n.RequireTransport(t, client, server)
}

// deadlineListener is what programs ask of a *net.TCPListener.
type deadlineListener interface {
	net.Listener
	SetDeadline(time.Time) error
}

func listenerHasADeadline(t *testing.T, n way) {
	l, ok := n.Listener(t).(deadlineListener)
	require.True(t, ok, "the listener has no SetDeadline")
	for _, deadline := range []func() time.Time{
		func() time.Time { return longAgo },
		func() time.Time { return time.Now().Add(10 * time.Millisecond) },
	} {
		accepting := start(func() error { return acceptAndClose(l) })
		requireBlocked(t, accepting)
		require.NoError(t, l.SetDeadline(deadline()))
		_ = requireTimeout(t, await(t, accepting), "accept")
		require.NoError(t, l.SetDeadline(time.Time{}))
	}
	client, server := n.Connect(t, l)
	requireHealthy(t, n, client, server)
}

func acceptAndClose(l net.Listener) error {
	c, err := l.Accept()
	if err != nil {
		return err
	}
	return c.Close()
}

func rawOf(t *testing.T, c net.Conn) syscall.RawConn {
	t.Helper()
	require.Implements(t, (*syscall.Conn)(nil), c)
	raw, err := c.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	return raw
}
