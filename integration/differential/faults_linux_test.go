package differential

import (
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/rdmanet"
)

// dropsAByte loses the 100th byte of a Read.
type dropsAByte struct{ rdmanet.Conn }

func (c dropsAByte) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 200 {
		n = 99 + copy(p[99:], p[100:n])
	}
	return n, err
}

// falseEOF ends its input together with its output.
type falseEOF struct {
	rdmanet.Conn
	shut atomic.Bool
}

func (c *falseEOF) CloseWrite() error {
	c.shut.Store(true)
	return c.Conn.CloseWrite()
}

func (c *falseEOF) Read(p []byte) (int, error) {
	if c.shut.Load() {
		return 0, io.EOF
	}
	return c.Conn.Read(p)
}

// wrongCount counts a byte of a Write that has timed out, without having sent it.
type wrongCount struct{ rdmanet.Conn }

func (c wrongCount) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if errors.Is(err, os.ErrDeadlineExceeded) && n < len(p)-1 {
		n++
	}
	return n, err
}

// sleepsOn applies a read deadline only at the start of the next Read.
type sleepsOn struct {
	rdmanet.Conn
	reading atomic.Bool
	next    atomic.Pointer[time.Time]
}

func (c *sleepsOn) SetReadDeadline(t time.Time) error {
	if c.reading.Load() {
		c.next.Store(&t)
		return nil
	}
	c.next.Store(nil)
	return c.Conn.SetReadDeadline(t)
}

func (c *sleepsOn) Read(p []byte) (int, error) {
	if t := c.next.Swap(nil); t != nil {
		_ = c.Conn.SetReadDeadline(*t) // the Read fails too
	}
	c.reading.Store(true)
	defer c.reading.Store(false)
	return c.Conn.Read(p)
}

// wrongKind reports EPIPE as a local Close.
type wrongKind struct{ rdmanet.Conn }

func (c wrongKind) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if errors.Is(err, syscall.EPIPE) {
		err = &net.OpError{Op: "write", Err: net.ErrClosed}
	}
	return n, err
}

// bareTimeout leaves the *net.OpError off a timeout.
type bareTimeout struct{ rdmanet.Conn }

func (c bareTimeout) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = os.ErrDeadlineExceeded
	}
	return n, err
}

// closesTwice lets a second Close succeed.
type closesTwice struct{ rdmanet.Conn }

func (c closesTwice) Close() error {
	_ = c.Conn.Close()
	return nil
}

func TestPlantedFaultsAreFoundAndShrunk(t *testing.T) {
	for _, fault := range []struct {
		name  string
		wrap  func(rdmanet.Conn) rdmanet.Conn
		class string // how the failure's class begins
		steps int
	}{
		{"dropped byte", func(c rdmanet.Conn) rdmanet.Conn { return dropsAByte{c} }, "a read ", 3},
		{"false EOF", func(c rdmanet.Conn) rdmanet.Conn { return &falseEOF{Conn: c} }, "a read returns EOF", 3},
		{"wrong count", func(c rdmanet.Conn) rdmanet.Conn { return wrongCount{c} }, "a write returns timeout", 2},
		{"deadline that does not wake", func(c rdmanet.Conn) rdmanet.Conn { return &sleepsOn{Conn: c} }, "a read blocks", 3},
		{"wrong kind of error", func(c rdmanet.Conn) rdmanet.Conn { return wrongKind{c} }, "a write returns ErrClosed", 3},
		{"wrong shape of error", func(c rdmanet.Conn) rdmanet.Conn { return bareTimeout{c} }, "an error has the wrong shape", 2},
		{"second Close succeeds", func(c rdmanet.Conn) rdmanet.Conn { return closesTwice{c} }, "Close returns ok", 1},
	} {
		t.Run(fault.name, func(t *testing.T) {
			leak.Check(t)
			n := kernelTCP(true)
			n.wrap = fault.wrap
			tr := newTester(t, n, lab.Loopback(), lab.Loopback())
			if mayHang := "a read blocks"; strings.HasPrefix(mayHang, fault.class) {
				tr.patience = 2 * time.Second // each hang costs all of it
			}

			var found trial
			for seed := uint64(0); found.failure == nil; seed++ {
				require.Less(t, seed, uint64(300), "no program finds the fault")
				found = tr.try(generate(seed), tr.patience)
			}
			small := tr.shrink(found)
			report := tr.report(found, small)
			t.Logf("seed %d, shrunk from %d steps: %v", found.program.seed, len(found.program.steps), small.program)
			assert.Contains(t, small.failure.class, fault.class, report)
			assert.Nil(t, small.reference.failure, report)
			assert.LessOrEqual(t, len(small.program.steps), fault.steps, report)
			assert.Contains(t, report, "-program '"+small.program.String()+"'")
		})
	}
}

func TestProgramsSurviveTheirText(t *testing.T) {
	seen := map[op]bool{}
	for seed := range uint64(200) {
		p := generate(seed)
		again, err := parse(seed, p.String())
		require.NoError(t, err)
		require.Equal(t, p, again)
		for _, s := range p.steps {
			seen[s.Op] = true
		}
	}
	assert.Len(t, seen, len(allOps), "some kind of step is never generated")

	for _, bad := range []string{"C.Read(1)", "A.Fly()", "A.Read(many)", "A.Read(-1)", "dialer=C", "ring=big"} {
		_, err := parse(0, bad)
		assert.ErrorContains(t, err, bad)
	}
}
