package grpcdial_test

import (
	"io"
	"net"
	"os"
	"reflect"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/mem"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/grpcdial"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

const bufferSize = 32 << 10

// readyConn has the method that gRPC looks for.
type readyConn interface {
	rdmanet.Conn
	ReadOnReady(size int, pool mem.BufferPool) (*[]byte, int, error)
}

// readyReader reads as gRPC does. It is its own pool, of one buffer.
type readyReader struct {
	readyConn
	buf  []byte
	lent atomic.Int32
}

func newReadyReader(t *testing.T, c net.Conn) *readyReader {
	t.Helper()
	require.Implements(t, (*readyConn)(nil), c)
	r := &readyReader{readyConn: c.(readyConn), buf: make([]byte, bufferSize)}
	t.Cleanup(func() { assert.Zero(t, r.lent.Load(), "buffers that were not given back") })
	return r
}

func (r *readyReader) Get(size int) *[]byte {
	r.lent.Add(1)
	r.buf = r.buf[:size]
	return &r.buf
}

func (r *readyReader) Put(*[]byte) { r.lent.Add(-1) }

func (r *readyReader) Read(p []byte) (int, error) {
	buf, n, err := r.ReadOnReady(min(len(p), bufferSize), r)
	if buf != nil {
		copy(p, (*buf)[:n])
		r.Put(buf)
	}
	return n, err
}

// eachPath runs a test with the two ends of a connection, on a ring and on the lifeline.
func eachPath(t *testing.T, test func(t *testing.T, w rdmanet.Conn, r *readyReader)) {
	for _, name := range []string{"shm", "plain client", "moved"} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			n := testnet.SharedMemory(t)
			l := grpcdial.NewListener(n.Listener(t))
			if name == "plain client" {
				n.Dial, n.Transport = testnet.Plain().Dial, rdmanet.TCP
			}
			client, server := n.Connect(t, l)
			r := newReadyReader(t, server)
			if name == "moved" {
				exchange(t, client, r)
				drain(t, client, server)
			}
			exchange(t, client, r)
			test(t, client, r)
		})
	}
}

func exchange(t *testing.T, w io.Writer, r io.Reader) {
	t.Helper()
	payload := testnet.Payload{Seed: 1, Size: 1000}
	require.NoError(t, payload.Send(w))
	require.NoError(t, payload.Verify(r))
}

// drain moves connections to TCP until the test ends.
func drain(t *testing.T, conns ...net.Conn) {
	t.Helper()
	rdmanet.Drain(rdmanet.SharedMemory)
	t.Cleanup(func() { rdmanet.Resume(rdmanet.SharedMemory) })
	for _, c := range conns {
		require.Eventually(t, func() bool { return rdmanet.Inspect(c).Moved }, testnet.Patience, time.Millisecond)
	}
}

func TestReadOnReadyDeliversTheStream(t *testing.T) {
	payload := testnet.Payload{Seed: 2, Size: 3 << 20}
	transfer := func(t *testing.T, w rdmanet.Conn, r *readyReader) {
		go func() {
			assert.NoError(t, payload.Send(w))
			assert.NoError(t, w.CloseWrite())
		}()
		require.NoError(t, payload.VerifyAll(r))
	}
	eachPath(t, transfer)
	t.Run("simulated RDMA", func(t *testing.T) {
		leak.Check(t)
		n := testnet.Sim(t, 3)
		client, server := n.Connect(t, grpcdial.NewListener(n.Listener(t)))
		transfer(t, client, newReadyReader(t, server))
	})
}

func TestReadOnReadyFollowsTheStreamOntoALinkAndOffIt(t *testing.T) {
	leak.Check(t)
	config := testnet.Config(rdmanet.SharedMemory)
	config.Upgrade = rdmanet.UpgradeBackground
	n := testnet.New(testnet.SharedMemory(t).Host, config)
	n.Transport = rdmanet.TCP
	client, server := n.Connect(t, grpcdial.NewListener(n.Listener(t)))
	r := newReadyReader(t, server)
	seed := uint64(0)
	transfer := func() {
		seed++
		payload, sent := testnet.Payload{Seed: seed, Size: 1 << 20}, make(chan error, 1)
		go func() { sent <- payload.Send(client) }()
		require.NoError(t, payload.Verify(r))
		require.NoError(t, <-sent)
	}
	for began := time.Now(); rdmanet.Inspect(server).Transport != rdmanet.SharedMemory; transfer() {
		require.Less(t, time.Since(began), testnet.Patience)
	}
	transfer()
	drain(t, client, server)
	transfer()
}

func TestReadOnReadyTakesWhatARawReadHasLeft(t *testing.T) {
	eachPath(t, func(t *testing.T, w rdmanet.Conn, r *readyReader) {
		payload := testnet.Payload{Seed: 4, Size: 5000}
		require.NoError(t, payload.Send(w))
		raw, err := r.readyConn.(syscall.Conn).SyscallConn()
		require.NoError(t, err)
		require.NoError(t, raw.Read(func(fd uintptr) bool {
			n, _, _ := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
			return n > 0
		}))
		require.NoError(t, payload.Verify(r))
	})
}

func TestReadOnReadyWaitsWithoutABufferUntilItIsInterrupted(t *testing.T) {
	eachPath(t, func(t *testing.T, w rdmanet.Conn, r *readyReader) {
		interrupt := func(how func() error, want error) {
			done := make(chan error, 1)
			go func() { _, err := r.Read(make([]byte, 1)); done <- err }()
			time.Sleep(20 * time.Millisecond) // a call that has not begun to wait only makes the test weaker
			require.Eventually(t, func() bool { return r.lent.Load() == 0 }, testnet.Patience, time.Millisecond)
			require.NoError(t, how())
			err := <-done
			require.ErrorIs(t, err, want)
			_, ofRead := r.readyConn.Read(make([]byte, 1))
			assert.Equal(t, ofRead, err)
		}
		interrupt(func() error { return r.SetReadDeadline(time.Now().Add(time.Millisecond)) }, os.ErrDeadlineExceeded)
		require.NoError(t, r.SetReadDeadline(time.Time{}))
		exchange(t, w, r)
		interrupt(r.Close, net.ErrClosed)
	})
}

func TestReadOnReadyReportsAReset(t *testing.T) {
	eachPath(t, func(t *testing.T, w rdmanet.Conn, r *readyReader) {
		require.NoError(t, w.SetLinger(0))
		require.NoError(t, w.Close())
		_, err := r.Read(make([]byte, 1))
		require.ErrorIs(t, err, syscall.ECONNRESET)
	})
}

func TestReadOnReadyAllocatesNothing(t *testing.T) {
	if testnet.Race {
		t.Skip("the race detector allocates")
	}
	eachPath(t, func(t *testing.T, w rdmanet.Conn, r *readyReader) {
		// The message is longer than what is read together with a record. It is written
		// by another goroutine, which on one processor runs only once the reader waits.
		message, got, asked := testnet.Payload{Seed: 5, Size: 2000}.Bytes(), make([]byte, 2000), make(chan struct{}, 1)
		defer close(asked)
		go func() {
			for range asked {
				_, _ = w.Write(message)
			}
		}()
		var err error
		// The runs outnumber the allocations of the call that a server makes for a busy plain client.
		assert.Zero(t, testing.AllocsPerRun(1000, func() {
			asked <- struct{}{}
			_, err = io.ReadFull(r, got)
		}))
		require.NoError(t, err)
		assert.Equal(t, message, got)
	})
}

func TestConnectionsKeepTheirMethods(t *testing.T) {
	leak.Check(t)
	n := testnet.SharedMemory(t)
	l := grpcdial.NewListener(n.Listener(t))
	assert.Same(t, l, rdmanet.Wrap(l))
	client, err := grpcdial.Dialer()(t.Context(), l.Addr().String())
	n.Adopt(t, client, err)
	server, err := l.Accept()
	n.Adopt(t, server, err)
	for _, c := range []net.Conn{client, server} {
		assert.Implements(t, (*readyConn)(nil), c)
		assert.Equal(t, rdmanet.SharedMemory, rdmanet.Inspect(c).Transport)
		original := reflect.TypeFor[*conn.Conn]()
		for i := range original.NumMethod() {
			_, ok := reflect.TypeOf(c).MethodByName(original.Method(i).Name)
			assert.True(t, ok, original.Method(i).Name)
		}
	}

	require.NoError(t, l.(interface{ SetDeadline(time.Time) error }).SetDeadline(time.Now()))
	_, err = l.Accept()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
}

func TestBareConnectionsStayBare(t *testing.T) {
	leak.Check(t)
	t.Setenv("RDMANET_TRANSPORTS", "tcp")
	l, err := grpcdial.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	client, err := grpcdial.Dialer()(t.Context(), l.Addr().String())
	assert.IsType(t, new(net.TCPConn), testnet.TCP().Adopt(t, client, err))
	server, err := l.Accept()
	assert.IsType(t, new(net.TCPConn), testnet.TCP().Adopt(t, server, err))
}

func liveHeap() int {
	runtime.GC()
	runtime.GC() // a sync.Pool keeps its contents through one collection
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// An older gRPC keeps its buffers on TCP too. `make test-newest` has one that gives them back.
func TestIdleConnectionsHoldNoMoreBuffersThanOnTCP(t *testing.T) {
	const conns = 50
	heapOfBothEnds := func(name string, l net.Listener, option grpc.DialOption, want rdmanet.Transport) (each int) {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			server := grpc.NewServer()
			grpc_health_v1.RegisterHealthServer(server, health.NewServer())
			go func() { _ = server.Serve(l) }()
			t.Cleanup(server.Stop)
			open := func() {
				p := check(t, connect(t, "passthrough:///"+l.Addr().String(), option))
				require.Equal(t, want, grpcdial.InspectPeer(p).Transport)
			}
			open()
			before := liveHeap()
			for range conns {
				open()
			}
			each = (liveHeap() - before) / conns
			t.Logf("gRPC %s: %.1f KiB for both ends", grpc.Version, float64(each)/1024)
		})
		return each
	}
	shm := testnet.SharedMemory(t)
	t.Setenv("RDMANET_SETUP_TIMEOUT", "20s")
	limit := heapOfBothEnds("net", testnet.Plain().Listener(t), grpc.EmptyDialOption{}, rdmanet.TCP) + bufferSize*3/4
	assert.Less(t, heapOfBothEnds("shm", grpcdial.NewListener(shm.Listener(t)), grpcdial.Option(), rdmanet.SharedMemory), limit)
	assert.Less(t, heapOfBothEnds("plain client", grpcdial.NewListener(shm.Listener(t)), grpc.EmptyDialOption{}, rdmanet.TCP), limit)
	assert.Less(t, heapOfBothEnds("plain server", testnet.Plain().Listener(t), grpcdial.Option(), rdmanet.TCP), limit)
}

// lateReader is held up before its system call, as a thread can be at any time.
type lateReader struct {
	*readyReader
	hold func()
}

func (r lateReader) Get(size int) *[]byte {
	r.hold()
	return r.readyReader.Get(size)
}

// Close throws the lifeline's input away, and more follows it into the socket.
func TestReadThatRacesWithCloseGetsNoLaterBytes(t *testing.T) {
	leak.Check(t)
	n := testnet.SharedMemory(t)
	client, server := n.Connect(t, grpcdial.NewListener(n.Listener(t)))
	r := newReadyReader(t, server)
	exchange(t, client, r)
	exchange(t, server, client)
	drain(t, client, server)
	var g tasks.Group
	defer g.Wait()
	g.Go(func() { _, _ = client.Write(testnet.Payload{Seed: 3, Size: 1 << 20}.Bytes()) })
	_, err := io.ReadFull(r, make([]byte, 1000))
	require.NoError(t, err)

	buf, _, err := r.ReadOnReady(bufferSize, lateReader{r, sync.OnceFunc(func() {
		g.Go(func() { assert.NoError(t, server.Close()) })
		_, err := client.Read(make([]byte, 1))
		assert.Equal(t, io.EOF, err)
		time.Sleep(20 * time.Millisecond)
	})})
	assert.ErrorIs(t, err, net.ErrClosed)
	if !assert.Nil(t, buf) {
		r.Put(buf)
	}
	assert.NoError(t, client.Close())
}
