package conn_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/fallback"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/shm"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/listener"
	"github.com/go-rdma/rdma/rdmanet"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// usage is the kernel's count of a thread's reads and writes. It leaves out splice, and
// has one of each for a sendfile.
type usage struct{ bytesRead, bytesWritten, reads, writes int }

// call runs on a thread of its own.
type call struct {
	counts *os.File
	before usage
	done   chan struct{}
	n      int64
	err    error
}

func begin(t *testing.T, f func() (int64, error)) *call {
	c, ready := &call{done: make(chan struct{})}, make(chan error)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		var err error
		if c.counts, err = os.Open("/proc/thread-self/io"); err == nil {
			c.before = c.total(t)
		}
		ready <- err
		c.n, c.err = f()
		c.done <- struct{}{}
		<-c.done
	}()
	require.NoError(t, <-ready)
	t.Cleanup(func() { _ = c.counts.Close() })
	return c
}

func beginCopy(t *testing.T, w io.Writer, r io.Reader) *call {
	return begin(t, func() (int64, error) { return io.Copy(w, r) })
}

func (c *call) total(t *testing.T) (u usage) {
	text := make([]byte, 512)
	n, _ := unix.Pread(int(c.counts.Fd()), text, 0)
	_, err := fmt.Sscanf(string(text[:max(n, 0)]), "rchar: %d\nwchar: %d\nsyscr: %d\nsyscw: %d", &u.bytesRead, &u.bytesWritten, &u.reads, &u.writes)
	assert.NoError(t, err)
	return u
}

// used returns what has been added since it was last called.
func (c *call) used(t *testing.T) usage {
	was := c.before
	c.before = c.total(t)
	return usage{c.before.bytesRead - was.bytesRead, c.before.bytesWritten - was.bytesWritten, c.before.reads - was.reads, c.before.writes - was.writes}
}

func (c *call) wait(t *testing.T) usage {
	t.Helper()
	select {
	case <-c.done:
	case <-time.After(testnet.Patience):
		require.FailNow(t, "the call never returned")
	}
	defer close(c.done)
	return c.used(t)
}

func assertSpliced(t *testing.T, u usage) {
	t.Helper()
	assert.Less(t, max(u.bytesRead, u.bytesWritten), 200*kib, "bytes that passed through memory")
}

// ends returns a connection for a copy, and its plain peer.
type ends func(*testing.T) (near, far rdmanet.Conn)

func connect(t *testing.T, dialing, listening testnet.Network) (client, server rdmanet.Conn) {
	l := listening.Listener(t)
	defer l.Close()
	dialed, err := dialing.Dial(t.Context(), "tcp", l.Addr().String())
	client = testnet.TCP().Adopt(t, dialed, err)
	accepted, err := l.Accept()
	return client, testnet.TCP().Adopt(t, accepted, err)
}

func plainEnds(t *testing.T) (near, far rdmanet.Conn) { return testnet.Plain().Pair(t) }

func dialedEnds(t *testing.T) (near, far rdmanet.Conn) {
	near, far = connect(t, testnet.SharedMemory(t), testnet.Plain())
	require.IsType(t, &conn.Conn{}, near)
	return near, far
}

func acceptedEnds(t *testing.T) (near, far rdmanet.Conn) {
	far, near = connect(t, testnet.Plain(), testnet.SharedMemory(t))
	require.IsType(t, &conn.Conn{}, near)
	return near, far
}

func (e ends) conns(t *testing.T) (near, far net.Conn) { return e(t) }

func unixEnds(t *testing.T) (near, far net.Conn) {
	l, err := net.Listen("unix", filepath.Join(t.TempDir(), "s"))
	require.NoError(t, err)
	defer l.Close()
	near, err = net.Dial("unix", l.Addr().String())
	require.NoError(t, err)
	far, err = l.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return near, far
}

func feed(t *testing.T, w io.WriteCloser, payload testnet.Payload) {
	var sender errgroup.Group
	sender.Go(func() error { return errors.Join(payload.Send(w), w.Close()) })
	t.Cleanup(func() { _, _ = w.Close(), sender.Wait() }) // the receiver finds any fault
}

func trafficOf(c net.Conn, kind transport.Kind) (read, written int) {
	traffic := c.(*conn.Conn).Stream().Traffic().By[kind]
	return int(traffic.Read), int(traffic.Written)
}

func pipes(t *testing.T) (n int) {
	names, err := filepath.Glob("/proc/self/fd/*")
	require.NoError(t, err)
	for _, name := range names {
		if info, err := os.Stat(name); err == nil && info.Mode()&os.ModeNamedPipe != 0 {
			n++
		}
	}
	return n
}

// passOn is a writer that hands a copy to its connection, as net/http's does.
type passOn struct{ rdmanet.Conn }

func TestCopiesBetweenSocketsSplice(t *testing.T) {
	plain, dialed, accepted := ends(plainEnds).conns, ends(dialedEnds).conns, ends(acceptedEnds).conns
	wrapped := func(t *testing.T) (net.Conn, net.Conn) { near, far := dialedEnds(t); return passOn{near}, far }
	for seed, test := range []struct {
		name     string
		from, to func(*testing.T) (near, far net.Conn)
		limited  bool
	}{
		{"Proxy", accepted, dialed, false},
		{"ProxyBack", dialed, accepted, false},
		{"ProxyLimited", accepted, dialed, true},
		{"ProxyToAWrapper", accepted, wrapped, false},
		{"FromTCP", plain, dialed, false},
		{"FromTCPLimited", plain, accepted, true},
		{"FromUnix", unixEnds, accepted, false},
		{"FromUnixLimited", unixEnds, dialed, true},
		{"ToTCP", dialed, plain, false},
		{"ToUnix", accepted, unixEnds, false},
	} {
		t.Run(test.name, func(t *testing.T) {
			leak.Check(t)
			src, sender := test.from(t)
			dst, receiver := test.to(t)
			all := testnet.Payload{Seed: uint64(seed), Size: 4*mib + seed}
			want, r, before := all, io.Reader(src), pipes(t)
			if test.limited {
				want.Size -= 70*kib + 1
				r = io.LimitReader(src, int64(want.Size))
			}
			feed(t, sender, all)
			copying := beginCopy(t, dst, r)
			require.NoError(t, want.Verify(receiver))
			assertSpliced(t, copying.wait(t))
			require.NoError(t, copying.err)
			assert.EqualValues(t, want.Size, copying.n)
			assert.LessOrEqual(t, pipes(t), before)
			if _, ours := src.(*conn.Conn); ours {
				read, _ := trafficOf(src, transport.TCP)
				assert.Equal(t, want.Size, read)
			}
			if _, ours := dst.(*conn.Conn); ours {
				_, written := trafficOf(dst, transport.TCP)
				assert.Equal(t, want.Size, written)
			}
			if limit, ok := r.(*io.LimitedReader); ok {
				assert.Zero(t, limit.N)
			}
			rest, err := io.ReadAll(src)
			require.NoError(t, err)
			assert.True(t, bytes.Equal(all.Bytes()[want.Size:], rest), "what lies behind the limit")
		})
	}
}

func TestCopiesToFilesSplice(t *testing.T) {
	leak.Check(t)
	payload := testnet.Payload{Seed: 20, Size: 4*mib + 1}
	for _, flags := range []int{0, os.O_APPEND} {
		src, sender := acceptedEnds(t)
		file, err := os.OpenFile(filepath.Join(t.TempDir(), "file"), os.O_RDWR|os.O_CREATE|flags, 0o600)
		require.NoError(t, err)
		defer file.Close()
		feed(t, sender, payload)
		copying := beginCopy(t, file, src)
		if u := copying.wait(t); flags == 0 {
			assertSpliced(t, u)
		} else {
			assert.GreaterOrEqual(t, u.writes, payload.Size/(32*kib), "as on TCP, a failed write would drop one buffer")
		}
		require.NoError(t, errors.Join(copying.err, payload.VerifyAll(io.NewSectionReader(file, 0, 8*mib))))
	}
	for _, flags := range []int{0, unix.O_NONBLOCK} {
		src, sender := dialedEnds(t)
		var fds [2]int
		require.NoError(t, unix.Pipe2(fds[:], unix.O_CLOEXEC|flags))
		r, w := os.NewFile(uintptr(fds[0]), "pipe"), os.NewFile(uintptr(fds[1]), "pipe")
		feed(t, sender, payload)
		copying := beginCopy(t, w, src)
		require.NoError(t, payload.Verify(r))
		assertSpliced(t, copying.wait(t))
		require.NoError(t, errors.Join(copying.err, r.Close(), w.Close()))
	}
}

func TestFilesAndBuffersTakeFewCalls(t *testing.T) {
	payload := testnet.Payload{Seed: 21, Size: 768 * kib} // which a socket takes at once
	name := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(name, payload.Bytes(), 0o600))
	for role, ends := range map[string]ends{"net": plainEnds, "Dialed": dialedEnds, "Accepted": acceptedEnds} {
		t.Run(role, func(t *testing.T) {
			near, far := ends(t)
			file, err := os.Open(name)
			require.NoError(t, err)
			defer file.Close()
			copying := beginCopy(t, near, file)
			assert.Less(t, copying.wait(t).writes, payload.Size/(64*kib), "sendfile") // a buffer would take twice as many
			require.NoError(t, errors.Join(copying.err, payload.Verify(far)))

			parts := net.Buffers(slices.Collect(slices.Chunk(payload.Bytes(), 8*kib)))
			writing := begin(t, func() (int64, error) { return rdmanet.WriteBuffers(near, &parts) })
			assert.Less(t, writing.wait(t).writes, payload.Size/(128*kib), "writev")
			require.NoError(t, errors.Join(writing.err, payload.Verify(far)))
		})
	}
}

func TestShortCopyTakesNoPipe(t *testing.T) {
	near, far := acceptedEnds(t)
	before, payload := pipes(t), testnet.Payload{Seed: 22, Size: 3000}
	echoing := beginCopy(t, near, near)
	for range 3 {
		require.NoError(t, errors.Join(payload.Send(far), payload.Verify(far)))
	}
	assert.LessOrEqual(t, pipes(t), before)
	require.NoError(t, far.CloseWrite())
	echoing.wait(t)
	require.NoError(t, echoing.err)
}

func TestSplicedCopyEndsAsOnTCP(t *testing.T) {
	type proxy struct{ sender, src, dst, receiver rdmanet.Conn }
	reset := func(c rdmanet.Conn) error { return errors.Join(c.SetLinger(0), c.Close()) }
	for name, test := range map[string]struct {
		writing bool // the copy waits for its destination
		end     func(proxy) error
		want    error
	}{
		"ReadDeadline":     {false, func(p proxy) error { return p.src.SetReadDeadline(time.Now()) }, os.ErrDeadlineExceeded},
		"CloseSource":      {false, func(p proxy) error { return p.src.Close() }, net.ErrClosed},
		"CloseRead":        {false, func(p proxy) error { return p.src.CloseRead() }, nil},
		"ResetSource":      {false, func(p proxy) error { return reset(p.sender) }, syscall.ECONNRESET},
		"WriteDeadline":    {true, func(p proxy) error { return p.dst.SetWriteDeadline(time.Now()) }, os.ErrDeadlineExceeded},
		"CloseDestination": {true, func(p proxy) error { return p.dst.Close() }, net.ErrClosed},
		"CloseWrite":       {true, func(p proxy) error { return p.dst.CloseWrite() }, syscall.EPIPE},
		"ResetDestination": {true, func(p proxy) error { return reset(p.receiver) }, syscall.ECONNRESET},
	} {
		for kinds, e := range map[string][2]ends{
			"net": {plainEnds, plainEnds}, "Both": {acceptedEnds, dialedEnds}, "Source": {dialedEnds, plainEnds}, "Destination": {plainEnds, acceptedEnds},
		} {
			t.Run(name+"/"+kinds, func(t *testing.T) {
				var p proxy
				p.src, p.sender = e[0](t)
				p.dst, p.receiver = e[1](t)
				require.NoError(t, errors.Join(p.dst.SetWriteBuffer(64*kib), p.receiver.SetReadBuffer(64*kib)))
				first, more := testnet.Payload{Seed: 23, Size: 300 * kib}, testnet.Payload{Seed: 24, Size: 3 * mib}
				copying := beginCopy(t, p.dst, p.src)
				require.NoError(t, errors.Join(first.Send(p.sender), first.Verify(p.receiver)))
				if test.writing {
					feed(t, p.sender, more)
				}
				time.Sleep(20 * time.Millisecond)
				require.NoError(t, test.end(p))
				assertSpliced(t, copying.wait(t))
				require.ErrorIs(t, copying.err, test.want)
				if test.want != nil {
					var op *net.OpError
					require.ErrorAs(t, copying.err, &op)
					assert.Same(t, op, copying.err, "programs assert the type")
					assert.Equal(t, "writeto", op.Op)
					assert.Equal(t, errors.Is(test.want, os.ErrDeadlineExceeded), os.IsTimeout(copying.err))
				}
				if name == "ResetDestination" {
					return
				}
				_ = p.dst.Close()
				more.Size = int(copying.n) - first.Size
				require.NoError(t, more.VerifyAll(p.receiver), "the count is exact")
			})
		}
	}
}

// relay has two copies: from a plain socket to a stream, and from its peer to another.
type relay struct {
	in, out          rdmanet.Conn
	writer, reader   net.Conn
	writing, reading *call
	seed             uint64
	total            int
}

func newRelay(t *testing.T, writer, reader net.Conn, seed uint64) *relay {
	r := &relay{writer: writer, reader: reader, seed: seed << 32}
	var src, dst net.Conn
	src, r.in = plainEnds(t)
	dst, r.out = plainEnds(t)
	require.NoError(t, r.out.SetDeadline(time.Now().Add(testnet.Patience)))
	// A copy that fails says why, and ends the test's wait.
	copying := func(w net.Conn, r io.Reader) *call {
		return begin(t, func() (int64, error) {
			n, err := io.Copy(w, r)
			if !assert.NoError(t, err) {
				_ = dst.Close()
			}
			return n, err
		})
	}
	r.writing, r.reading = copying(writer, src), copying(dst, reader)
	return r
}

// pass sends bytes through both copies, and calls midway while they are on their way.
func (r *relay) pass(t *testing.T, size int, midway func()) {
	t.Helper()
	r.seed, r.total = r.seed+1, r.total+size
	payload := testnet.Payload{Seed: r.seed, Size: size}
	var sender errgroup.Group
	sender.Go(func() error { return payload.Send(r.in) })
	got := make([]byte, size)
	split := rand.New(rand.NewPCG(r.seed, 0)).IntN(size/2 + 1)
	_, err := io.ReadFull(r.out, got[:split])
	require.NoError(t, err)
	midway()
	_, err = io.ReadFull(r.out, got[split:])
	require.NoError(t, errors.Join(err, payload.Verify(bytes.NewReader(got)), sender.Wait()))
}

// requireOn passes bytes until they all go by one transport. On TCP they must be spliced.
func (r *relay) requireOn(t *testing.T, kind transport.Kind) {
	t.Helper()
	const size = 2 * mib
	for deadline := time.Now().Add(testnet.Patience / 2); ; {
		before, _ := trafficOf(r.reader, kind)
		r.writing.used(t)
		r.reading.used(t)
		r.pass(t, size, func() {})
		// A ring's last bytes are counted after they have been passed on.
		if after, _ := trafficOf(r.reader, kind); after-before >= size || kind != transport.TCP && after-before > size/2 {
			break
		}
		require.True(t, time.Now().Before(deadline), "the bytes do not go by %v: %v", kind, rdmanet.Inspect(r.reader).Reason)
	}
	if kind == transport.TCP {
		assertSpliced(t, r.writing.used(t))
		assertSpliced(t, r.reading.used(t))
	}
}

func (r *relay) finish(t *testing.T) {
	t.Helper()
	require.NoError(t, r.in.CloseWrite())
	r.writing.wait(t)
	require.NoError(t, r.writer.Close())
	r.reading.wait(t)
	require.NoError(t, errors.Join(r.writing.err, r.reading.err))
	assert.EqualValues(t, r.total, r.writing.n)
	assert.EqualValues(t, r.total, r.reading.n)
}

// lateCalls is shared memory that holds back a call, and all behind it, until open.
type lateCalls struct {
	shm.Transport
	mu     sync.Mutex
	opened bool
	held   []func()
}

type lateChannel struct {
	link.Channel
	*lateCalls
}

func (l *lateCalls) Dial(ctx context.Context, door link.Address, intro wire.Intro, s *settings.Settings) (*link.Session, error) {
	session, err := l.Transport.Dial(ctx, door, intro, s)
	if err == nil {
		session.Channel = lateChannel{session.Channel, l}
	}
	return session, err
}

func (c lateChannel) Send(messages ...wire.Message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range messages {
		if !c.opened && (m.Kind == wire.Call || c.held != nil) {
			c.held = append(c.held, func() { c.Channel.Send(m) })
		} else {
			c.Channel.Send(m)
		}
	}
}

func (l *lateCalls) open() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.opened = true
	for _, send := range l.held {
		send()
	}
}

// latePair returns two ends that stay bare until open is called.
func latePair(t *testing.T) (dialed, accepted net.Conn, open func()) {
	door, s := &lateCalls{}, testnet.SimSettings()
	s.Transports, s.AwaitSetup = transport.SetOf(transport.SharedMemory, transport.TCP), false
	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	l := listener.New(tcp, testnet.Engine(door), s)
	t.Cleanup(func() { _ = l.Close() })
	dialed, err = (&fallback.Dialer{Engine: testnet.Engine(door)}).Dial(t.Context(), &net.Dialer{}, s, "tcp", l.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = dialed.Close() })
	accepted, err = l.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = accepted.Close() })
	return dialed, accepted, door.open
}

func TestSplicedCopyTakesALinkAndLeavesIt(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			leak.Check(t)
			writer, reader, open := latePair(t)
			if seed%2 == 1 {
				writer, reader = reader, writer
			}
			r := newRelay(t, writer, reader, seed)
			r.requireOn(t, transport.TCP)
			r.pass(t, 4*mib, open)
			r.moveAndReturn(t, rdmanet.SharedMemory)
		})
	}
}

func TestCopySplicesAfterAMove(t *testing.T)     { spliceAfterAMove(t, testnet.Sim(t, 3)) }
func TestRDMACopySplicesAfterAMove(t *testing.T) { spliceAfterAMove(t, testnet.RDMA(t)) }

func spliceAfterAMove(t *testing.T, n testnet.Network) {
	client, server := n.Pair(t)
	newRelay(t, client, server, 5).moveAndReturn(t, rdmanet.RDMA)
}

func (r *relay) moveAndReturn(t *testing.T, fast rdmanet.Transport) {
	t.Helper()
	r.requireOn(t, transport.Kind(fast))
	defer rdmanet.Resume(fast)
	r.pass(t, 4*mib, func() { rdmanet.Drain(fast) })
	r.requireOn(t, transport.TCP)
	r.pass(t, 4*mib, func() { rdmanet.Resume(fast) })
	r.requireOn(t, transport.Kind(fast))
	r.finish(t)
}

// The test plays both engines. The marker comes during the reader's copy, or lies behind
// bytes that wait for it.
func TestSpliceStopsAtAMarker(t *testing.T) {
	leak.Check(t)
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 1))
		writer, reader, _ := latePair(t)
		if seed%2 == 1 {
			writer, reader = reader, writer
		}
		src, in := plainEnds(t)
		dst, out := unixEnds(t)
		require.NoError(t, out.SetDeadline(time.Now().Add(testnet.Patience)))
		bare := testnet.Payload{Seed: seed, Size: 300*kib + random.IntN(200*kib)}
		framed := testnet.Payload{Seed: ^seed, Size: 1 + random.IntN(mib)}
		writing := beginCopy(t, writer, src)
		var reading *call
		if seed%4 < 2 {
			reading = beginCopy(t, dst, reader)
		}
		require.NoError(t, bare.Send(in))
		require.Eventually(t, func() bool { _, n := trafficOf(writer, transport.TCP); return n == bare.Size }, testnet.Patience, time.Millisecond)

		marker := wire.Marker{Hash: wire.NewToken(), Token: wire.NewToken()}
		reader.(*conn.Conn).Stream().Apply(func(s *path.Stream) {
			assert.True(t, s.Reader.Expect(wire.Offset(bare.Size), marker.Hash))
		})
		writer.(*conn.Conn).Stream().Apply(func(s *path.Stream) {
			proposal, _ := s.Writer.Propose()
			assert.True(t, s.Writer.Accept(proposal, marker))
			assert.Equal(t, bare.Bytes()[:path.MaxOpening], s.Writer.Opening())
		})
		first := testnet.Payload{Seed: seed + 100, Size: 1 + random.IntN(100)}
		require.NoError(t, first.Send(in))
		require.Eventually(t, func() bool { _, n := trafficOf(writer, transport.TCP); return n > bare.Size }, testnet.Patience, time.Millisecond)
		if feed(t, in, framed); reading == nil {
			reading = beginCopy(t, dst, reader)
		}
		require.NoError(t, errors.Join(bare.Verify(out), first.Verify(out), framed.Verify(out)), "seed %d", seed)
		reader.(*conn.Conn).Stream().Apply(func(s *path.Stream) {
			assert.Equal(t, bare.Bytes()[:path.MaxOpening], s.Reader.Opening())
		})
		assertSpliced(t, writing.wait(t))
		require.NoError(t, writer.Close())
		assertSpliced(t, reading.wait(t))
		require.NoError(t, errors.Join(writing.err, reading.err, dst.Close(), testnet.Payload{}.VerifyAll(out)))
	}
}
