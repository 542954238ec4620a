package integration

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// rawRules are those for SyscallConn. They hold for TCP too.
var rawRules = []rule{
	rawPeekSeesIdleDataAndTheEnd,
	rawPeekSeesAReset,
	rawReadWaitsForNewBytes,
	rawPeekLeavesBytesToEveryReader,
	rawAndOrdinaryCallsShareTheStream,
	rawWritesFillTheBuffersAndThenWait,
	rawWriteOutlastsADeadlineAndClose,
	rawWriteFailsOnAnEndedStream,
	rawReadMayWrite,
	rawCallsFailAsInPackageNet,
	controlGetsTheTCPSocket,
	bufferSizesHaveAnEffect,
}

// A sight is what a pool sees of an idle connection.
type sight string

const (
	seenIdle  sight = "idle"
	seenData  sight = "data"
	seenEnd   sight = "the end"
	seenReset sight = "a reset"
)

func peek(fd uintptr, p []byte) (int, error) {
	n, _, err := unix.Recvfrom(int(fd), p, unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return n, err
}

func look(t *testing.T, c net.Conn) sight {
	t.Helper()
	var n int
	var err error
	require.NoError(t, rawOf(t, c).Read(func(fd uintptr) bool {
		n, err = peek(fd, make([]byte, 1))
		return true
	}))
	switch {
	case errors.Is(err, unix.EAGAIN):
		return seenIdle
	case errors.Is(err, unix.ECONNRESET):
		return seenReset
	case n > 0:
		return seenData
	}
	require.NoError(t, err)
	return seenEnd
}

// requireSight requires that want is the first thing to be seen on an idle connection.
func requireSight(t *testing.T, c net.Conn, want sight) {
	t.Helper()
	got := look(t, c)
	for began := time.Now(); got == seenIdle && time.Since(began) < testnet.Patience; got = look(t, c) {
		time.Sleep(time.Millisecond)
	}
	require.Equal(t, want, got)
}

// rawIO reads and writes by system calls.
type rawIO struct{ raw syscall.RawConn }

func (r rawIO) Read(p []byte) (n int, err error) {
	rawErr := r.raw.Read(func(fd uintptr) bool {
		n, err = unix.Read(int(fd), p)
		return !errors.Is(err, unix.EAGAIN)
	})
	if n == 0 && len(p) > 0 {
		err = io.EOF
	}
	return max(n, 0), cmp.Or(rawErr, err)
}

func (r rawIO) Write(p []byte) (total int, err error) {
	rawErr := r.raw.Write(func(fd uintptr) bool {
		for err = nil; total < len(p) && err == nil; {
			var n int
			n, err = unix.Write(int(fd), p[total:])
			total += max(n, 0)
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return total, cmp.Or(rawErr, err)
}

func rawPeekSeesIdleDataAndTheEnd(t *testing.T, n way) {
	for _, used := range []bool{false, true} {
		client, server := pair(t, n)
		if used {
			requireHealthy(t, n, client, server)
			require.Equal(t, seenIdle, look(t, client))
			require.NoError(t, write(server, []byte("x")))
			requireSight(t, client, seenData)
			require.Equal(t, seenData, look(t, client))
			require.NoError(t, readByte(client))
		}
		require.Equal(t, seenIdle, look(t, client))
		require.NoError(t, server.Close())
		requireSight(t, client, seenEnd)
		assert.Same(t, io.EOF, readByte(client))
	}
}

func rawPeekSeesAReset(t *testing.T, n way) {
	for _, peeks := range []bool{true, false} {
		client, server := pair(t, n)
		requireHealthy(t, n, client, server)
		require.NoError(t, rawOf(t, server).Control(func(fd uintptr) {
			assert.NoError(t, unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
		}))
		require.NoError(t, server.Close())
		if peeks {
			requireSight(t, client, seenReset)
			continue
		}
		// A poll leaves the error for Read.
		require.NoError(t, rawOf(t, client).Read(func(fd uintptr) bool {
			polled := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
			_, _ = unix.Poll(polled, 0)
			return polled[0].Revents&unix.POLLERR != 0
		}))
		require.ErrorIs(t, requireOpError(t, readByte(client), "read"), syscall.ECONNRESET)
	}
}

func rawReadWaitsForNewBytes(t *testing.T, n way) {
	client, server := pair(t, n)
	raw, header := rawOf(t, client), make([]byte, 5)
	var calls atomic.Int32
	peeking := start(func() error {
		return raw.Read(func(fd uintptr) bool {
			calls.Add(1)
			got, _ := peek(fd, header)
			return got == len(header)
		})
	})
	for _, part := range []string{"he", "l", "lo, world"} {
		requireBlocked(t, peeking)
		require.NoError(t, write(server, []byte(part)))
	}
	require.NoError(t, await(t, peeking))
	assert.Equal(t, "hello", string(header))
	assert.LessOrEqual(t, calls.Load(), int32(6), "calls for three arrivals")

	require.NoError(t, server.CloseWrite())
	got, err := io.ReadAll(rawIO{raw})
	require.NoError(t, err)
	assert.Equal(t, "hello, world", string(got))
}

func rawPeekLeavesBytesToEveryReader(t *testing.T, n way) {
	payload := testnet.Payload{Seed: 40, Size: 600*kib + 1}
	toSocket := func(to way, copyAll func(w, r net.Conn) error) func(net.Conn) error {
		return func(c net.Conn) error {
			near, far := pair(t, to)
			received := start(func() error { return payload.VerifyAll(far) })
			return errors.Join(copyAll(near, c), near.Close(), await(t, received))
		}
	}
	whole := func(w, r net.Conn) error { _, err := io.Copy(w, r); return err }
	// Package net tries sendfile for each of these.
	pieces := func(w, r net.Conn) (err error) {
		for left := payload.Size; left > 0 && err == nil; left -= 50 * kib {
			_, err = io.Copy(w, io.LimitReader(struct {
				io.Reader
				syscall.Conn
			}{r, r.(syscall.Conn)}, 50*kib))
		}
		return err
	}
	for name, read := range map[string]func(net.Conn) error{
		"Read": func(c net.Conn) error { return payload.VerifyAll(c) },
		"to memory": func(c net.Conn) error {
			var got bytes.Buffer
			_, err := io.Copy(&got, c)
			return errors.Join(err, payload.VerifyAll(&got))
		},
		"to a file": func(c net.Conn) error {
			file, err := os.Create(filepath.Join(t.TempDir(), "copy"))
			require.NoError(t, err)
			defer file.Close()
			_, err = file.ReadFrom(struct {
				io.Reader
				syscall.Conn
			}{c, c.(syscall.Conn)})
			return errors.Join(err, payload.VerifyAll(io.NewSectionReader(file, 0, mib)))
		},
		"to a socket":           toSocket(wayOf(testnet.Plain()), whole),
		"to a socket in pieces": toSocket(wayOf(testnet.Plain()), pieces),
		"to another connection": toSocket(n, whole),
	} {
		client, server := pair(t, n)
		if _, plain := client.(*net.TCPConn); plain && name != "Read" && name != "to a socket in pieces" {
			continue // Package net's splice leaves pipes in a pool.
		}
		sent := start(func() error { return errors.Join(payload.Send(server), server.CloseWrite()) })
		time.Sleep(10 * time.Millisecond) // More than a copy's first piece is there to be seen.
		requireSight(t, client, seenData)
		require.NoError(t, read(client), name)
		require.NoError(t, await(t, sent))
	}
}

// either makes each call in one of two ways, at random.
type either struct {
	random *rand.Rand
	ways   [2]io.ReadWriter
}

func mixCalls(t *testing.T, c net.Conn, seed uint64) either {
	t.Helper()
	return either{rand.New(rand.NewPCG(seed, 0)), [2]io.ReadWriter{c, rawIO{rawOf(t, c)}}}
}

func (e either) Read(p []byte) (int, error)  { return e.ways[e.random.IntN(2)].Read(p) }
func (e either) Write(p []byte) (int, error) { return e.ways[e.random.IntN(2)].Write(p) }

func rawAndOrdinaryCallsShareTheStream(t *testing.T, n way) {
	client, server := pair(t, n)
	payload := testnet.Payload{Seed: 41, Size: 3*mib + 1}
	writer, reader := mixCalls(t, client, 1), mixCalls(t, server, 2)
	sent := start(func() error { return payload.Send(writer) })
	require.NoError(t, payload.Verify(reader))
	require.NoError(t, await(t, sent))
	requireHealthy(t, n, client, server)
}

func rawWritesFillTheBuffersAndThenWait(t *testing.T, n way) {
	client, server := pair(t, n)
	raw, data, taken := rawOf(t, client), floodBytes(), 0
	// A function that does not ask to wait is not made to.
	for refusals := 0; refusals < 3; {
		require.NoError(t, raw.Write(func(fd uintptr) bool {
			if n, err := unix.Write(int(fd), data[taken:]); err == nil {
				taken += n
			} else if refusals++; assert.ErrorIs(t, err, unix.EAGAIN) {
				time.Sleep(20 * time.Millisecond)
			}
			return true
		}))
		require.Less(t, taken, len(data))
	}
	if n.Host.IsLoopback() {
		assert.Greater(t, taken, 2*mib)
	}

	require.NoError(t, client.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	more, err := rawIO{raw}.Write(data[taken:])
	_ = requireTimeout(t, err, "raw-write")
	require.NoError(t, client.SetWriteDeadline(time.Time{}))

	sent := start(func() error {
		_, err := rawIO{raw}.Write(data[taken+more:])
		return errors.Join(err, client.Close())
	})
	requireBlocked(t, sent)
	require.NoError(t, flood.VerifyAll(rawIO{rawOf(t, server)}))
	require.NoError(t, await(t, sent))
}

func rawWriteOutlastsADeadlineAndClose(t *testing.T, n way) {
	for _, closes := range []bool{false, true} {
		client, server := pair(t, n)
		requireHealthy(t, n, client, server)
		taken := testnet.Payload{Seed: flood.Seed}
		var closing <-chan error
		require.NoError(t, rawOf(t, client).Write(func(fd uintptr) bool {
			var err error
			taken.Size, err = unix.Write(int(fd), floodBytes())
			assert.NoError(t, errors.Join(err, client.SetWriteDeadline(longAgo)))
			if closes {
				closing = start(client.Close)
				time.Sleep(20 * time.Millisecond)
			}
			return true
		}))
		if !closes {
			_ = requireTimeout(t, write(client, []byte("late")), "write")
			closing = start(client.Close)
		}
		require.NoError(t, await(t, closing))
		require.NoError(t, taken.VerifyAll(server))
	}
}

func rawWriteFailsOnAnEndedStream(t *testing.T, n way) {
	client, server := pair(t, n)
	require.NoError(t, rawOf(t, server).Write(func(fd uintptr) bool {
		return assert.NoError(t, unix.Shutdown(int(fd), unix.SHUT_WR))
	}))
	assert.Same(t, io.EOF, readByte(client))
	_, err := rawIO{rawOf(t, server)}.Write([]byte("late"))
	require.ErrorIs(t, err, syscall.EPIPE)

	require.NoError(t, server.Close())
	_, err = rawIO{rawOf(t, client)}.Write(floodBytes())
	require.True(t, errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET), "got %v", err)
}

// A client can save a system call by sending its request in place of the first read.
func rawReadMayWrite(t *testing.T, n way) {
	client, server := pair(t, n)
	echoing := start(func() error { echo(server); return nil })
	asked, answer := false, make([]byte, 1)
	require.NoError(t, rawOf(t, client).Read(func(fd uintptr) bool {
		if !asked {
			_, err := unix.Write(int(fd), []byte("?"))
			asked = true
			return !assert.NoError(t, err)
		}
		n, _ := unix.Read(int(fd), answer)
		return n >= 0
	}))
	assert.Equal(t, "?", string(answer))
	require.NoError(t, errors.Join(client.Close(), await(t, echoing)))
}

func rawCallsFailAsInPackageNet(t *testing.T, n way) {
	client, server := pair(t, n)
	requireHealthy(t, n, client, server)
	raw := rawOf(t, client)
	calls := map[string]func(func(uintptr) bool) error{"raw-read": raw.Read, "raw-write": raw.Write}
	never := func(uintptr) bool { return false }
	uncalled := func(uintptr) bool { return assert.Fail(t, "the function was called") || true }
	for op, call := range calls {
		require.NoError(t, client.SetDeadline(time.Now().Add(20*time.Millisecond)))
		opError := requireTimeout(t, call(never), op)
		assert.Equal(t, client.LocalAddr(), opError.Source)
		assert.Equal(t, client.RemoteAddr(), opError.Addr)
		_ = requireTimeout(t, call(uncalled), op)
	}
	require.NoError(t, client.SetDeadline(time.Time{}))
	requireHealthy(t, n, client, server)

	reading, writing := start(func() error { return raw.Read(never) }), start(func() error { return raw.Write(never) })
	requireBlocked(t, reading, writing)
	require.NoError(t, client.Close())
	require.ErrorIs(t, requireOpError(t, await(t, reading), "raw-read"), net.ErrClosed)
	require.ErrorIs(t, requireOpError(t, await(t, writing), "raw-write"), net.ErrClosed)
	for op, call := range calls {
		require.ErrorIs(t, requireOpError(t, call(uncalled), op), net.ErrClosed)
	}
	opError := requireOpError(t, rawOf(t, client).Control(func(fd uintptr) { uncalled(fd) }), "raw-control")
	require.ErrorIs(t, opError, net.ErrClosed)
	assert.Equal(t, client.LocalAddr(), opError.Addr)
}

func controlGetsTheTCPSocket(t *testing.T, n way) {
	client, server := pair(t, n)
	require.NoError(t, rawOf(t, client).Control(func(fd uintptr) {
		peer, err := unix.Getpeername(int(fd))
		require.NoError(t, err)
		assert.Equal(t, server.LocalAddr().(*net.TCPAddr).Port, peer.(*unix.SockaddrInet4).Port)
		require.NoError(t, client.SetKeepAlivePeriod(77*time.Second))
		idle, err := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_KEEPIDLE)
		require.NoError(t, err)
		assert.Equal(t, 77, idle)
	}))
	requireHealthy(t, n, client, server)
}

func bufferSizesHaveAnEffect(t *testing.T, n way) {
	client, server := pair(t, n)
	const size = 48 * kib
	require.NoError(t, errors.Join(client.SetWriteBuffer(size), server.SetReadBuffer(size)))
	for option, c := range map[int]net.Conn{unix.SO_SNDBUF: client, unix.SO_RCVBUF: server} {
		require.NoError(t, rawOf(t, c).Control(func(fd uintptr) {
			got, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, option)
			assert.NoError(t, err)
			assert.Equal(t, 2*size, got, "Linux doubles the size")
		}))
	}
	taken := saturate(t, client)
	assert.Less(t, taken.Size, rdmanet.Inspect(client).RingSize+deepBatch.Size/2)
}

func TestRawExit(t *testing.T) {
	t.Run("net", func(t *testing.T) { loopbackRoute(testnet.Plain()).run(t, rawPeekSeesAKilledPeer) })
	t.Run("shm", func(t *testing.T) { loopbackRoute(testnet.SharedMemory(t)).run(t, rawPeekSeesAKilledPeer) })
}

func TestRDMARawExit(t *testing.T) { rdmaRoute(t).run(t, rawPeekSeesAKilledPeer) }

func rawPeekSeesAKilledPeer(t *testing.T, r route) {
	server := r.serve(t, serveEcho)
	c, payload := server.dial(t), testnet.Payload{Seed: 42, Size: 20 * kib}
	require.NoError(t, duplex(c, payload, payload))
	server.requireOneConn(t)
	require.Equal(t, seenIdle, look(t, c))
	server.Kill()
	require.Error(t, server.Wait(t))
	// Once the TCP connection has ended, the very first look must tell.
	require.NoError(t, rawOf(t, c).Control(func(fd uintptr) {
		for found := 0; found <= 0; {
			found, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, -1)
		}
	}))
	require.Equal(t, seenEnd, look(t, c))
}
