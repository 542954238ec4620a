package integration

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// sharedCopyRules hold for kernel TCP, and so for every way.
var sharedCopyRules = []rule{
	copyResumesAfterADeadline,
	endedCopyLeavesTheFileAtItsCount,
	sourceWithWriteToKeepsWhatIsNotSent,
	limitsAndOffsetsAreExact,
	filesDoNotInterleave,
	httpServesRanges,
	directFileFollowsAHeader,
	specialFilesArriveWhole,
	recordsAreNotCutAtTheEndOfTheRing,
	failingSourcesGiveTheirErrors,
	endedCopyDropsAtMostOneBufferOfAPipe,
	destinationsGetEveryByte,
	failingDestinationsCountExactly,
	datagramsFitAsOnTCP,
	writersGetPiecesAsSmallAsOnTCP,
	stalledSourceHoldsUpNoCall,
	stalledDestinationHoldsUpNoCall,
	readBesideACopyLosesNothing,
}

// stricterCopyRules are those that kernel TCP keeps only by chance, or not at all.
var stricterCopyRules = []rule{
	copyThatCannotStartTakesNothing,
	directFileIsReadAtAnyOffset,
	directFileIsWrittenToAnyLength,
	copyGoesOnThroughAMove,
}

func TestCopies(t *testing.T) { onEveryWay(t, runCopyRules) }

func TestRDMACopies(t *testing.T) { onRDMAWays(t, runCopyRules) }

func runCopyRules(t *testing.T, p way) {
	rules := sharedCopyRules
	if p.hasHadALink() {
		rules = slices.Concat(rules, stricterCopyRules)
	}
	for _, check := range p.share(rules) {
		t.Run(nameOf(check), func(t *testing.T) { check(t, p) })
	}
}

// receive reads c to its end in the background. The result waits for that.
func receive(t *testing.T, c io.Reader) func() []byte {
	var got bytes.Buffer
	done := start(func() error { _, err := got.ReadFrom(c); return err })
	return func() []byte {
		t.Helper()
		require.NoError(t, await(t, done))
		return got.Bytes()
	}
}

func requireSame(t *testing.T, want, got []byte) {
	t.Helper()
	require.True(t, bytes.Equal(want, got), "got %d bytes that are not the %d expected", len(got), len(want))
}

func open(t *testing.T, path string, flags int) *os.File {
	t.Helper()
	f, err := os.OpenFile(path, flags, 0o600)
	if flags&unix.O_DIRECT != 0 && errors.Is(err, unix.EINVAL) {
		t.Skip("needs a TMPDIR that allows O_DIRECT")
	}
	require.NoError(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func newPipe(t *testing.T, flags int) (r, w *os.File) {
	t.Helper()
	var fds [2]int
	require.NoError(t, unix.Pipe2(fds[:], flags|unix.O_NONBLOCK|unix.O_CLOEXEC))
	r, w = os.NewFile(uintptr(fds[0]), "pipe"), os.NewFile(uintptr(fds[1]), "pipe")
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	return r, w
}

func offsetOf(t *testing.T, f *os.File) int64 {
	t.Helper()
	offset, err := f.Seek(0, io.SeekCurrent)
	require.NoError(t, err)
	return offset
}

// stall is a deadline that passes after a copy has begun. If it passes before,
// TCP's copy drops a buffer.
func stall() time.Time {
	if lab.Emulated() {
		return time.Now().Add(500 * time.Millisecond)
	}
	return time.Now().Add(100 * time.Millisecond)
}

// wrappedFile is a program's own file type. TCP sends it with sendfile too.
type wrappedFile struct{ *os.File }

// blockedCopy starts a copy that cannot finish, and returns once it has sent a byte.
func blockedCopy(t *testing.T, client, server net.Conn, r io.Reader) (wait func() (int64, error)) {
	var n int64
	done := start(func() (err error) { n, err = io.Copy(client, r); return err })
	require.NoError(t, readByte(server))
	requireBlocked(t, done)
	return func() (int64, error) { err := await(t, done); return n, err }
}

func sourceWithWriteToKeepsWhatIsNotSent(t *testing.T, p way) {
	client, server := pair(t, p)
	source := bytes.NewBuffer(floodBytes())
	require.NoError(t, client.SetWriteDeadline(stall()))
	n, err := client.ReadFrom(source)
	require.ErrorIs(t, requireOpError(t, err, "readfrom"), os.ErrDeadlineExceeded)
	assert.Equal(t, flood.Size-int(n), source.Len())
	require.NoError(t, client.CloseWrite())
	require.NoError(t, testnet.Payload{Seed: flood.Seed, Size: int(n)}.VerifyAll(server))
}

func copyResumesAfterADeadline(t *testing.T, p way) {
	data := floodBytes()
	path := writeFile(t, data)
	for name, wrap := range map[string]func(*os.File) io.Reader{
		"File":    func(f *os.File) io.Reader { return f },
		"Limited": func(f *os.File) io.Reader { return io.LimitReader(f, int64(len(data))) },
		"Wrapped": func(f *os.File) io.Reader { return io.LimitReader(wrappedFile{f}, int64(len(data))) },
	} {
		t.Run(name, func(t *testing.T) {
			client, server := pair(t, p)
			file := open(t, path, os.O_RDONLY)
			source := wrap(file)
			wait := blockedCopy(t, client, server, source)
			require.NoError(t, client.SetWriteDeadline(time.Now()))
			first, err := wait()
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			assert.True(t, os.IsTimeout(err))
			require.Equal(t, first, offsetOf(t, file))

			require.NoError(t, client.SetWriteDeadline(time.Time{}))
			got := receive(t, server)
			second, err := io.Copy(client, source)
			require.NoError(t, errors.Join(err, client.CloseWrite()))
			assert.EqualValues(t, len(data), first+second)
			requireSame(t, data[1:], got())
		})
	}
}

func endedCopyLeavesTheFileAtItsCount(t *testing.T, p way) {
	data := floodBytes()
	path := writeFile(t, data)
	for name, end := range map[string]func(client, server rdmanet.Conn) error{
		"Close":      func(client, _ rdmanet.Conn) error { return client.Close() },
		"CloseWrite": func(client, _ rdmanet.Conn) error { return client.CloseWrite() },
		"Reset":      func(_, server rdmanet.Conn) error { return errors.Join(server.SetLinger(0), server.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			client, server := pair(t, p)
			file := open(t, path, os.O_RDONLY)
			source := &io.LimitedReader{R: file, N: int64(len(data))}
			wait := blockedCopy(t, client, server, source)
			require.NoError(t, end(client, server))
			n, err := wait()
			_ = requireOpError(t, err, "readfrom")
			assert.Equal(t, n, offsetOf(t, file))
			assert.Equal(t, int64(len(data))-n, source.N)
			if name != "Reset" {
				requireSame(t, data[1:n], receive(t, server)())
			}
		})
	}
}

func copyThatCannotStartTakesNothing(t *testing.T, p way) {
	client, _ := pair(t, p)
	require.NoError(t, client.SetWriteDeadline(longAgo))
	for _, path := range []string{writeFile(t, floodBytes()[:100*kib]), "/proc/self/cmdline"} {
		file := open(t, path, os.O_RDONLY)
		n, err := io.Copy(client, file)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		assert.Zero(t, n)
		assert.Zero(t, offsetOf(t, file), path)
	}
}

func copyGoesOnThroughAMove(t *testing.T, p way) {
	data := floodBytes()
	client, server := pair(t, p)
	wait := blockedCopy(t, client, server, open(t, writeFile(t, data), os.O_RDONLY))
	require.NoError(t, p.move(client, server))
	path := writeFile(t, data[:1])
	file := open(t, path, os.O_WRONLY|os.O_APPEND)
	stored := start(func() error { _, err := io.Copy(file, server); return err })
	n, err := wait()
	require.NoError(t, errors.Join(err, client.CloseWrite(), await(t, stored)))
	assert.EqualValues(t, len(data), n)
	requireSame(t, data, receive(t, open(t, path, os.O_RDONLY))())
}

func limitsAndOffsetsAreExact(t *testing.T, p way) { copyRanges(t, p, os.O_RDONLY) }

func directFileIsReadAtAnyOffset(t *testing.T, p way) {
	copyRanges(t, p, os.O_RDONLY|unix.O_DIRECT)
}

// copyRanges sends seeded ranges of a file, some of which pass its end.
func copyRanges(t *testing.T, p way, flags int) {
	data := floodBytes()[:200*kib+77]
	file := open(t, writeFile(t, data), flags)
	client, server := pair(t, p)
	got := receive(t, server)
	var want []byte
	random := rand.New(rand.NewPCG(5, 5))
	for range 40 {
		from, length := random.IntN(len(data)+1), random.IntN(1<<random.IntN(20))
		to := min(from+length, len(data))
		_, err := file.Seek(int64(from), io.SeekStart)
		require.NoError(t, err)
		n, err := io.CopyN(client, file, int64(length))
		if to-from < length {
			require.Equal(t, io.EOF, err)
		} else {
			require.NoError(t, err)
		}
		require.EqualValues(t, to-from, n)
		require.EqualValues(t, to, offsetOf(t, file))
		want = append(want, data[from:to]...)
	}
	require.NoError(t, client.CloseWrite())
	requireSame(t, want, got())
}

func filesDoNotInterleave(t *testing.T, p way) {
	data := floodBytes()
	client, server := pair(t, p)
	wait := blockedCopy(t, client, server, open(t, writeFile(t, data), os.O_RDONLY))
	trailer := start(func() error { return write(client, []byte("trailer")) })
	requireBlocked(t, trailer)
	got := receive(t, server)
	_, err := wait()
	require.NoError(t, errors.Join(err, await(t, trailer), client.CloseWrite()))
	requireSame(t, append(bytes.Clone(data[1:]), "trailer"...), got())
}

// oneConn is a listener that has one connection.
type oneConn struct {
	net.Listener
	conns chan net.Conn
}

func (l oneConn) Accept() (net.Conn, error) {
	if c, ok := <-l.conns; ok {
		return c, nil
	}
	return nil, net.ErrClosed
}

func (oneConn) Close() error { return nil }

func httpServesRanges(t *testing.T, p way) {
	data := floodBytes()[:mib+4321]
	path := writeFile(t, data)
	direct := open(t, path, os.O_RDONLY|unix.O_DIRECT)
	client, server := pair(t, p)
	l := oneConn{conns: make(chan net.Conn, 1)}
	l.conns <- server
	close(l.conns)
	err := http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		if r.URL.Path == "/direct" {
			http.ServeContent(w, r, "", time.Time{}, direct)
		} else {
			http.ServeFile(w, r, path)
		}
	}))
	require.ErrorIs(t, err, net.ErrClosed)

	transport := &http.Transport{Dial: func(string, string) (net.Conn, error) { return client, nil }}
	defer transport.CloseIdleConnections()
	get := func(name string, from, to int) {
		request, err := http.NewRequest(http.MethodGet, "http://files/"+name, nil)
		require.NoError(t, err)
		if to-from < len(data) {
			request.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", from, to-1))
		}
		response, err := transport.RoundTrip(request)
		require.NoError(t, err)
		defer response.Body.Close()
		requireSame(t, data[from:to], receive(t, response.Body)())
	}
	get("plain", 0, len(data))
	get("plain", 1, 2)
	get("plain", 4097, 600*kib+3)
	get("plain", mib, len(data))
	// net/http reads the first 512 bytes itself, which takes a disk with blocks that small.
	if _, err := direct.ReadAt(make([]byte, 32*kib)[:512], 0); err == nil {
		get("direct", 8*kib, 40*kib)
		if p.hasHadALink() { // sendfile refuses a part of a block
			get("direct", 0, len(data))
			get("direct", 4*kib, 600*kib+3)
		}
	}
}

func directFileFollowsAHeader(t *testing.T, p way) {
	size := mib + 300*kib + 123
	if !p.hasHadALink() {
		size = 20*kib + 123 // sendfile cannot go on after the socket has taken a part of a block
	}
	data := floodBytes()[:size]
	file := open(t, writeFile(t, data), os.O_RDONLY|unix.O_DIRECT)
	client, server := pair(t, p)
	got := receive(t, server)
	require.NoError(t, write(client, []byte("header\n")))
	_, err := io.CopyN(client, wrappedFile{file}, 8*kib)
	require.NoError(t, err)
	n, err := io.Copy(client, file)
	require.NoError(t, errors.Join(err, client.CloseWrite()))
	assert.EqualValues(t, size-8*kib, n)
	requireSame(t, append([]byte("header\n"), data...), got())
}

func specialFilesArriveWhole(t *testing.T, p way) {
	client, server := pair(t, p)
	got := receive(t, server)
	var want []byte
	send := func(r io.Reader, content []byte) {
		t.Helper()
		n, err := io.Copy(client, r)
		require.NoError(t, err)
		require.EqualValues(t, len(content), n)
		want = append(want, content...)
	}
	for _, path := range []string{"/proc/version", "/proc/self/cmdline", "/sys/devices/system/cpu/possible", "/dev/null", writeFile(t, nil)} {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		send(open(t, path, os.O_RDONLY), content)
	}
	send(io.LimitReader(open(t, "/dev/zero", os.O_RDONLY), 100*kib+1), make([]byte, 100*kib+1))

	payload := testnet.Payload{Seed: 6, Size: 600*kib + 1}
	fifo := filepath.Join(t.TempDir(), "fifo")
	require.NoError(t, unix.Mkfifo(fifo, 0o600))
	fed := start(func() error { return os.WriteFile(fifo, payload.Bytes(), 0) })
	send(open(t, fifo, os.O_RDONLY), payload.Bytes())
	require.NoError(t, errors.Join(await(t, fed), client.CloseWrite()))
	requireSame(t, want, got())
}

// These sources drop or refuse a record that does not fit one read.
func recordsAreNotCutAtTheEndOfTheRing(t *testing.T, p way) {
	record := floodBytes()[:3000]
	feed := func(t *testing.T, r, w *os.File) (io.Reader, []byte) {
		_, err := w.Write(record)
		require.NoError(t, errors.Join(err, w.Close()))
		return r, record
	}
	for name, source := range map[string]func(*testing.T) (io.Reader, []byte){
		"PacketPipe": func(t *testing.T) (io.Reader, []byte) {
			r, w := newPipe(t, unix.O_DIRECT)
			return feed(t, r, w)
		},
		"PacketSocket": func(t *testing.T) (io.Reader, []byte) {
			fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
			require.NoError(t, err)
			r := os.NewFile(uintptr(fds[0]), "socket")
			t.Cleanup(func() { _ = r.Close() })
			return feed(t, r, os.NewFile(uintptr(fds[1]), "socket"))
		},
		"Sysctl": func(t *testing.T) (io.Reader, []byte) {
			const path = "/proc/sys/kernel/pid_max"
			content, err := os.ReadFile(path)
			require.NoError(t, err)
			return open(t, path, os.O_RDONLY), content
		},
	} {
		t.Run(name, func(t *testing.T) {
			client, server := pair(t, p)
			header := floodBytes()[:max(rdmanet.Inspect(client).RingSize, kib)-2]
			got := receive(t, server)
			require.NoError(t, write(client, header))
			r, content := source(t)
			_, err := io.Copy(client, r)
			require.NoError(t, errors.Join(err, client.CloseWrite()))
			requireSame(t, append(bytes.Clone(header), content...), got())
		})
	}
}

func failingSourcesGiveTheirErrors(t *testing.T, p way) {
	client, server := pair(t, p)
	path := writeFile(t, []byte("content"))
	closed := open(t, path, os.O_RDONLY)
	require.NoError(t, closed.Close())
	silent, _ := newPipe(t, 0)
	require.NoError(t, silent.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
	for source, want := range map[*os.File]error{
		closed:                            os.ErrClosed,
		silent:                            os.ErrDeadlineExceeded,
		open(t, path, os.O_WRONLY):        syscall.EBADF,
		open(t, t.TempDir(), os.O_RDONLY): syscall.EISDIR,
	} {
		n, err := io.Copy(client, source)
		assert.ErrorIs(t, err, want)
		assert.Zero(t, n)
	}
	exchange(t, client, server)
}

// A pipe cannot take bytes back.
func endedCopyDropsAtMostOneBufferOfAPipe(t *testing.T, p way) {
	data := floodBytes()
	client, server := pair(t, p)
	r, w := newPipe(t, 0)
	fed := start(func() error { _, err := w.Write(data); return errors.Join(err, w.Close()) })
	require.NoError(t, client.SetWriteDeadline(stall()))
	n, err := io.Copy(client, r)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, client.CloseWrite())
	requireSame(t, data[:n], receive(t, server)())
	left := receive(t, r)()
	require.NoError(t, await(t, fed))
	assert.LessOrEqual(t, len(data)-int(n)-len(left), 32*kib)
}
