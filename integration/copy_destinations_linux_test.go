package integration

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// These are the rules of TestCopies for destinations, and for copies that stall.

// sending returns a connection on which the payload arrives, in ragged pieces.
func (p way) sending(t *testing.T, payload testnet.Payload) rdmanet.Conn {
	client, server := pair(t, p)
	var sender errgroup.Group
	sender.Go(func() error { return errors.Join(payload.Send(client), client.CloseWrite()) })
	t.Cleanup(func() { _, _ = client.Close(), sender.Wait() }) // the receiver finds any fault
	return server
}

// copyToFile requires that a stream ends up behind the header of a file.
func copyToFile(t *testing.T, p way, flags int, header []byte) *os.File {
	payload := testnet.Payload{Seed: 8, Size: mib + 100*kib + 9}
	path := writeFile(t, header)
	file := open(t, path, os.O_WRONLY|flags)
	if flags&os.O_APPEND == 0 {
		_, err := file.Seek(0, io.SeekEnd)
		require.NoError(t, err)
	}
	n, err := io.Copy(file, p.sending(t, payload))
	require.NoError(t, err)
	assert.EqualValues(t, payload.Size, n)
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	requireSame(t, append(header, payload.Bytes()...), got)
	return file
}

func destinationsGetEveryByte(t *testing.T, p way) {
	copyToFile(t, p, 0, []byte("header\n"))
	copyToFile(t, p, os.O_APPEND, []byte("header\n"))

	payload := testnet.Payload{Seed: 9, Size: 600*kib + 1}
	r, w := newPipe(t, 0)
	got := receive(t, r)
	source := p.sending(t, payload)
	_, err := io.CopyN(w, source, 70*kib+1)
	require.NoError(t, err)
	_, err = io.Copy(w, source)
	require.NoError(t, errors.Join(err, w.Close()))
	requireSame(t, payload.Bytes(), got())
}

func directFileIsWrittenToAnyLength(t *testing.T, p way) {
	copyToFile(t, p, unix.O_DIRECT|os.O_APPEND, []byte("header\n"))
	file := copyToFile(t, p, unix.O_DIRECT, nil)
	flags, err := unix.FcntlInt(file.Fd(), unix.F_GETFL, 0)
	require.NoError(t, err)
	assert.NotZero(t, flags&unix.O_DIRECT, "the file has lost O_DIRECT")
}

func failingDestinationsCountExactly(t *testing.T, p way) {
	payload := testnet.Payload{Seed: 10, Size: 600 * kib}
	// A ring keeps what the destination did not take. TCP drops it.
	requireRest := func(t *testing.T, source io.Reader, n int64) {
		if p.isOnALink() {
			requireSame(t, payload.Bytes()[n:], receive(t, source)())
		}
	}
	t.Run("FullDevice", func(t *testing.T) {
		n, err := io.Copy(open(t, "/dev/full", os.O_WRONLY|os.O_APPEND), p.sending(t, payload))
		require.ErrorIs(t, err, syscall.ENOSPC)
		assert.Zero(t, n)
	})
	t.Run("FileThatCannotGrow", func(t *testing.T) {
		fd, err := unix.MemfdCreate("full", unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC)
		require.NoError(t, err)
		file := os.NewFile(uintptr(fd), "full")
		defer file.Close()
		require.NoError(t, file.Truncate(100*kib))
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_GROW)
		require.NoError(t, err)
		source := p.sending(t, payload)
		n, err := io.Copy(file, source)
		require.ErrorIs(t, err, syscall.EPERM)
		require.Equal(t, n, offsetOf(t, file))
		requireSame(t, payload.Bytes()[:n], receive(t, io.NewSectionReader(file, 0, n))())
		requireRest(t, source, n)
	})
	t.Run("PipeWithADeadline", func(t *testing.T) {
		r, w := newPipe(t, 0)
		source := p.sending(t, payload)
		require.NoError(t, w.SetWriteDeadline(stall()))
		n, err := io.Copy(w, source)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, w.Close())
		requireSame(t, payload.Bytes()[:n], receive(t, r)())
		requireRest(t, source, n)
	})
}

func datagramsFitAsOnTCP(t *testing.T, p way) {
	sink, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	defer sink.Close()
	tunnel, err := net.Dial("udp", sink.LocalAddr().String())
	require.NoError(t, err)
	defer tunnel.Close()
	client, server := pair(t, p)
	sent := start(func() error { return errors.Join(write(client, floodBytes()[:256*kib]), client.CloseWrite()) })
	n, err := io.Copy(tunnel, server)
	require.NoError(t, errors.Join(err, await(t, sent)))
	assert.EqualValues(t, 256*kib, n)
}

// pieceLog is a program's own writer, which notes the largest piece.
type pieceLog struct {
	got     []byte
	largest int
}

func (l *pieceLog) Write(p []byte) (int, error) {
	l.got, l.largest = append(l.got, p...), max(l.largest, len(p))
	return len(p), nil
}

func writersGetPiecesAsSmallAsOnTCP(t *testing.T, p way) {
	client, server := pair(t, p)
	data := floodBytes()[:300*kib]
	require.NoError(t, errors.Join(write(client, data), client.CloseWrite()))
	var pieces pieceLog
	_, err := io.Copy(&pieces, server)
	require.NoError(t, err)
	requireSame(t, data, pieces.got)
	assert.LessOrEqual(t, pieces.largest, 32*kib)
}

func stalledSourceHoldsUpNoCall(t *testing.T, p way) {
	for name, source := range map[string]func(*testing.T) (io.Reader, io.WriteCloser){
		"Reader":     func(*testing.T) (io.Reader, io.WriteCloser) { return io.Pipe() },
		"Pipe":       func(t *testing.T) (io.Reader, io.WriteCloser) { return newPipe(t, 0) },
		"Connection": func(t *testing.T) (io.Reader, io.WriteCloser) { return pair(t, p) },
	} {
		t.Run(name, func(t *testing.T) {
			r, feed := source(t)
			client, server := pair(t, p)
			copying := start(func() error { _, err := io.Copy(client, r); return err })
			require.NoError(t, errors.Join(answer.Send(feed), answer.Verify(server)))
			requireBlocked(t, copying)

			requireHealthy(t, p, client, server)
			require.NoError(t, await(t, start(client.Close)))
			assert.Same(t, io.EOF, readByte(server))
			require.NoError(t, errors.Join(feed.Close(), await(t, copying)))
		})
	}
}

// stalledCopy has peer send more than a pipe holds, and copies c to that pipe. It returns
// once the copy has begun, with a reader of all that it writes.
func stalledCopy(t *testing.T, c, peer net.Conn, sent []byte) (copied io.ReadCloser, done <-chan error) {
	t.Helper()
	r, w := newPipe(t, 0)
	_, err := unix.FcntlInt(controlFD(t, w), unix.F_SETPIPE_SZ, os.Getpagesize())
	require.NoError(t, err)
	require.NoError(t, write(peer, sent))
	done = start(func() error { _, err := io.Copy(w, c); return errors.Join(err, w.Close()) })
	first := make([]byte, 1)
	_, err = r.Read(first)
	require.NoError(t, err)
	requireBlocked(t, done)
	return struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(first), r), r}, done
}

// controlFD is f.Fd, which before Go 1.25 would end the file's deadlines.
func controlFD(t *testing.T, f *os.File) (descriptor uintptr) {
	t.Helper()
	raw, err := f.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { descriptor = fd }))
	return descriptor
}

func readToError(c net.Conn) error {
	_, err := io.Copy(io.Discard, struct{ io.Reader }{c})
	return err
}

func stalledDestinationHoldsUpNoCall(t *testing.T, p way) {
	client, server := pair(t, p)
	copied, copying := stalledCopy(t, client, server, floodBytes()[:200*kib])
	require.NoError(t, errors.Join(answer.Send(client), answer.Verify(server)))

	require.NoError(t, client.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	_ = requireTimeout(t, await(t, start(func() error { return readToError(client) })), "read")
	require.NoError(t, client.SetReadDeadline(time.Time{}))
	look(t, client)

	reading := start(func() error { return readToError(client) })
	requireBlocked(t, reading)
	require.NoError(t, await(t, start(client.Close)))
	require.ErrorIs(t, await(t, reading), net.ErrClosed)
	require.NoError(t, copied.Close())
	require.Error(t, await(t, copying))
}

// Which of the two gets a byte is open. Each goes to one.
func readBesideACopyLosesNothing(t *testing.T, p way) {
	client, server := pair(t, p)
	data := floodBytes()[:2*mib]
	copied, copying := stalledCopy(t, client, server, data[:200*kib])
	byRead := receive(t, client)
	sent := start(func() error { return errors.Join(write(server, data[200*kib:]), server.CloseWrite()) })
	got := slices.Concat(receive(t, copied)(), byRead())
	require.NoError(t, errors.Join(await(t, sent), await(t, copying)))
	tally := func(b []byte) (counts [256]int) {
		for _, value := range b {
			counts[value]++
		}
		return counts
	}
	assert.Equal(t, tally(data), tally(got))
}
