package integration

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

var exits = []scenario{
	writeCloseExitReachesAFastReader,
	writeCloseExitReachesASlowReader,
	fullBufferOutlivesItsWriter,
	exitWithoutCloseLosesNothing,
	killLosesNothing,
	exitWithLingerZeroResets,
}

func TestExit(t *testing.T) {
	requireLinux(t)
	t.Run("net", func(t *testing.T) { loopbackRoute(testnet.Plain()).run(t, exits...) })
	t.Run("shm", func(t *testing.T) { loopbackRoute(testnet.SharedMemory(t)).run(t, exits...) })
	t.Run(plainPeer, func(t *testing.T) {
		n := testnet.Plain()
		n.Name = plainPeer
		loopbackRoute(n).run(t, exits...)
	})
	t.Run(background, func(t *testing.T) { loopbackRoute(inBackground(testnet.SharedMemory(t)).Network).run(t, exits...) })
}

func TestRDMAExit(t *testing.T) {
	rdmaRoute(t).run(t, exits...)
}

// lastWords is several times any ring, since small sizes hide a lost tail.
var lastWords = testnet.Payload{Seed: flood.Seed, Size: 5*mib + 7}

// An ending is how a sender spends its last moments.
type ending string

const (
	writeThenClose ending = "write-close" // lastWords in one Write, then Close
	fillThenClose  ending = "fill-close"  // as much of flood as fits, whose size it prints, then Close
	writeOnly      ending = "write"       // lastWords in one Write, and no Close
	writeAndWait   ending = "write-wait"  // as writeOnly, then a line, and no exit
	writeAbort     ending = "write-abort" // as writeOnly, with a linger time of zero
)

// sendRole makes one connection, waits for a byte, plays an ending and exits at
// once. Its arguments are the ending, the network, and "dial" with an address or
// "listen" with a host.
func sendRole(args []string) error {
	n := networkNamed(args[1])
	c, err := connectOnce(n, args[2] == "dial", args[3])
	if err != nil {
		return err
	}
	if err := errors.Join(readByte(c), checkTransport(n, c)); err != nil {
		return err
	}

	switch ending(args[0]) {
	case writeThenClose:
		err = errors.Join(write(c, lastWords.Bytes()), c.SetWriteDeadline(time.Now()), c.Close())
	case fillThenClose:
		var taken testnet.Payload
		taken, err = fill(c)
		fmt.Println(taken.Size)
		err = errors.Join(err, c.Close())
	case writeOnly:
		err = write(c, lastWords.Bytes())
	case writeAndWait:
		printOutcome(write(c, lastWords.Bytes()))
		return readByte(c)
	case writeAbort:
		err = errors.Join(c.(rdmanet.Conn).SetLinger(0), write(c, lastWords.Bytes()))
	}
	if err == nil {
		// Unlike os.Exit, this skips the race detector's second of grace.
		syscall.Exit(0)
	}
	return err
}

func connectOnce(n testnet.Network, dial bool, address string) (net.Conn, error) {
	if dial {
		return n.Dial(context.Background(), "tcp", address)
	}
	l, err := listenAndTell(n, address)
	if err != nil {
		return nil, err
	}
	return l.Accept()
}

// withSender runs check twice: with a sender that has dialed this process, and
// with one that has accepted it.
func withSender(t *testing.T, r route, e ending, check func(t *testing.T, sender *lab.Process, c net.Conn)) {
	t.Helper()
	startSender := func(t *testing.T, side, address string) *lab.Process {
		t.Helper()
		return r.peer.Start(t, "send", lab.Options{Args: []string{string(e), r.Name, side, address}})
	}
	begin := func(t *testing.T, sender *lab.Process, c net.Conn) {
		t.Helper()
		closeIfStuck(t, c)
		require.NoError(t, write(c, []byte{0}))
		check(t, sender, c)
	}
	t.Run("dialer", func(t *testing.T) {
		l := r.Listener(t)
		closeIfStuck(t, l)
		sender := startSender(t, "dial", l.Addr().String())
		c, err := l.Accept()
		begin(t, sender, r.Adopt(t, c, err))
	})
	t.Run("acceptor", func(t *testing.T) {
		sender := startSender(t, "listen", r.peer.Addr().String())
		c, err := r.Dial(t.Context(), "tcp", sender.Line(t))
		begin(t, sender, r.Adopt(t, c, err))
	})
}

func writeCloseExitReachesAFastReader(t *testing.T, r route) {
	withSender(t, r, writeThenClose, func(t *testing.T, sender *lab.Process, c net.Conn) {
		require.NoError(t, lastWords.VerifyAll(c))
		require.NoError(t, sender.Wait(t))
	})
}

// slowReader pauses before each Read.
type slowReader struct{ io.Reader }

func (r slowReader) Read(p []byte) (int, error) {
	time.Sleep(time.Millisecond)
	return r.Reader.Read(p)
}

func writeCloseExitReachesASlowReader(t *testing.T, r route) {
	withSender(t, r, writeThenClose, func(t *testing.T, sender *lab.Process, c net.Conn) {
		// The reader leaves the tail unread until the sender is gone.
		var head bytes.Buffer
		_, err := io.CopyN(struct{ io.Writer }{&head}, slowReader{c}, int64(lastWords.Size-32*kib))
		require.NoError(t, err)
		require.NoError(t, sender.Wait(t))
		require.NoError(t, lastWords.VerifyAll(io.MultiReader(&head, c)))
	})
}

func fullBufferOutlivesItsWriter(t *testing.T, r route) {
	withSender(t, r, fillThenClose, func(t *testing.T, sender *lab.Process, c net.Conn) {
		size, err := strconv.Atoi(sender.Line(t))
		require.NoError(t, err)
		require.NoError(t, sender.Wait(t))
		require.NoError(t, testnet.Payload{Seed: flood.Seed, Size: size}.VerifyAll(c))
	})
}

func exitWithoutCloseLosesNothing(t *testing.T, r route) {
	withSender(t, r, writeOnly, func(t *testing.T, sender *lab.Process, c net.Conn) {
		require.NoError(t, lastWords.VerifyAll(c))
		require.NoError(t, sender.Wait(t))
	})
}

func killLosesNothing(t *testing.T, r route) {
	withSender(t, r, writeAndWait, func(t *testing.T, sender *lab.Process, c net.Conn) {
		head := make([]byte, lastWords.Size-32*kib)
		_, err := io.ReadFull(c, head)
		require.NoError(t, err)
		require.Equal(t, "ok", sender.Line(t))
		sender.Kill()
		require.Error(t, sender.Wait(t))
		require.NoError(t, lastWords.VerifyAll(io.MultiReader(bytes.NewReader(head), c)))
	})
}

func exitWithLingerZeroResets(t *testing.T, r route) {
	withSender(t, r, writeAbort, func(t *testing.T, sender *lab.Process, c net.Conn) {
		got, err := io.ReadAll(c)
		require.True(t, bytes.HasPrefix(lastWords.Bytes(), got), "the %d bytes that came are wrong", len(got))
		require.ErrorIs(t, err, syscall.ECONNRESET)
		require.NoError(t, sender.Wait(t))
	})
}
