package rdmanet_test

import (
	"crypto/tls"
	"encoding/json"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestMain(m *testing.M) { lab.Main(m, nil) }

// dial connects to a new listener of n with the given configuration.
func dial(t *testing.T, n testnet.Network, config rdmanet.Config) (net.Conn, error) {
	t.Helper()
	c, err := (&rdmanet.Dialer{Config: config}).Dial("tcp", n.Listener(t).Addr().String())
	if err == nil {
		t.Cleanup(func() { _ = c.Close() })
	}
	return c, err
}

func TestFieldBeatsVariable(t *testing.T) {
	leak.Check(t)
	n := testnet.SharedMemory(t)
	t.Setenv("RDMANET_RING_SIZE", " 16 kib ")
	for field, want := range map[int]int{0: 16 << 10, 3000: 4096, 1 << 20: 16 << 10 /* the listener's wish */} {
		c, err := dial(t, n, rdmanet.Config{RingSize: field})
		require.NoError(t, err)
		assert.Equal(t, rdmanet.Info{Transport: rdmanet.SharedMemory, RingSize: want}, rdmanet.Inspect(c))
	}
}

func TestTransportsVariableAlwaysNarrows(t *testing.T) {
	leak.Check(t)
	n := testnet.SharedMemory(t)
	t.Setenv("RDMANET_TRANSPORTS", "TCP,")
	n.Transport = rdmanet.TCP
	client, server := n.Pair(t)
	assert.Equal(t, rdmanet.ReasonDisabled, rdmanet.Inspect(client).Code)
	assert.Equal(t, rdmanet.ReasonDisabled, rdmanet.Inspect(server).Code)

	_, err := dial(t, n, rdmanet.Config{Transports: []rdmanet.Transport{rdmanet.SharedMemory}})
	require.ErrorContains(t, err, "RDMANET_TRANSPORTS allows none of the program's transports: add one of [shm]")
}

func TestWithoutTCPAFallbackIsAnError(t *testing.T) {
	leak.Check(t)
	only := rdmanet.Config{Transports: []rdmanet.Transport{rdmanet.SharedMemory}}
	_, err := dial(t, testnet.SharedMemory(t), only)
	require.NoError(t, err)
	_, err = dial(t, testnet.Plain(), only)
	require.IsType(t, &net.OpError{}, err) //nolint:testifylint // Programs assert the type, so it may not be wrapped.
	assert.Equal(t, rdmanet.ReasonPlainPeer, rdmanet.CodeOf(err))
	assert.Empty(t, rdmanet.CodeOf(io.EOF))
}

func TestWrongSettingsAreNamed(t *testing.T) {
	leak.Check(t)
	for want, config := range map[string]rdmanet.Config{
		"Config.RingSize is -1: want a size from 64 B to 64 MiB": {RingSize: -1},
		"Config.Transports holds 9":                              {Transports: []rdmanet.Transport{9}},
		"a timeout in Config is negative":                        {StallTimeout: -time.Second},
	} {
		_, err := dial(t, testnet.Plain(), config)
		require.ErrorContains(t, err, want)
	}

	plain := testnet.Plain().Listener(t)
	t.Setenv("RDMANET_SPIN", "fast")
	_, dialErr := rdmanet.Dial("tcp", plain.Addr().String())
	_, listenErr := rdmanet.Listen("tcp", "127.0.0.1:0")
	_, acceptErr := rdmanet.Wrap(plain).Accept()
	for _, err := range []error{dialErr, listenErr, acceptErr} {
		require.IsType(t, &net.OpError{}, err) //nolint:testifylint // Programs assert the type, so it may not be wrapped.
		require.ErrorContains(t, err, `RDMANET_SPIN="fast": want off, or a time`)
	}
}

func TestWrap(t *testing.T) {
	leak.Check(t)
	n := testnet.SharedMemory(t)
	inner := testnet.Plain().Listener(t)
	l := rdmanet.Wrap(inner)
	assert.Same(t, l, rdmanet.Wrap(l))
	n.Connect(t, l)

	require.NoError(t, inner.Close())
	_, err := l.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
}

func TestInspectSeesThroughWrappers(t *testing.T) {
	leak.Check(t)
	client, server := testnet.SharedMemory(t).Pair(t)
	assert.Equal(t, rdmanet.SharedMemory, rdmanet.Inspect(tls.Client(struct{ net.Conn }{client}, nil)).Transport)
	local, remote := *server.LocalAddr().(*net.TCPAddr), *server.RemoteAddr().(*net.TCPAddr)
	assert.Equal(t, rdmanet.SharedMemory, rdmanet.InspectAddrs(&local, &remote).Transport)

	plain, _ := testnet.Plain().Pair(t)
	pipe, _ := net.Pipe()
	for _, c := range []net.Conn{plain, pipe, nil} {
		info := rdmanet.Inspect(c)
		assert.Equal(t, rdmanet.ReasonUnmanaged, info.Code)
		assert.ErrorContains(t, info.Reason, "rdmanet.Dial")
	}
}

func TestWriteBuffers(t *testing.T) {
	leak.Check(t)
	for _, n := range []testnet.Network{testnet.TCP(), testnet.SharedMemory(t)} {
		client, server := n.Pair(t)
		payload := testnet.Payload{Seed: 1, Size: 20_000}
		data := payload.Bytes()
		buffers := net.Buffers{data[:12], nil, data[12:9000], data[9000:]}
		written, err := rdmanet.WriteBuffers(client, &buffers)
		require.NoError(t, err)
		assert.EqualValues(t, payload.Size, written)
		assert.Empty(t, buffers)
		require.NoError(t, payload.Verify(server))
	}
}

func TestTransportAsText(t *testing.T) {
	text, err := json.Marshal(map[rdmanet.Transport]rdmanet.Transport{rdmanet.RDMA: rdmanet.SharedMemory})
	require.NoError(t, err)
	assert.JSONEq(t, `{"rdma": "shm"}`, string(text))

	var got rdmanet.Transport
	require.NoError(t, got.UnmarshalText([]byte(" RDMA")))
	assert.Equal(t, rdmanet.RDMA, got)
	require.ErrorContains(t, got.UnmarshalText([]byte("udp")), "want shm, rdma or tcp")
}

func TestPinnedLimitFollowsTheVariableWithoutADial(t *testing.T) {
	t.Setenv("RDMANET_PINNED_MEMORY", "")
	usual := rdmanet.Stats().PinnedLimit
	t.Setenv("RDMANET_SPIN", "nonsense")
	t.Setenv("RDMANET_PINNED_MEMORY", "3M")
	assert.EqualValues(t, 3<<20, rdmanet.Stats().PinnedLimit)
	t.Setenv("RDMANET_PINNED_MEMORY", "")
	assert.Equal(t, usual, rdmanet.Stats().PinnedLimit)
}

func TestDeviceWithAPortIsAnError(t *testing.T) {
	config := rdmanet.ListenConfig{Config: rdmanet.Config{Devices: []string{"rxe0:1"}}}
	_, err := config.Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.ErrorContains(t, err, `Config.Devices: "rxe0:1" names a port`)
}
