package differential

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	engine "github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/process"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

const ampleMemory = settings.GiB

// hasten has streams overflow, shrink and return within the few milliseconds that a program
// takes. The guests are slow enough for the usual times.
func hasten() {
	process.ConfigureBudgets()
	if lab.Emulated() {
		return
	}
	for _, t := range []*engine.Timing{&process.Engine.Timing, &testnet.Timing} {
		t.Retry, t.Hold, t.Spacing = 4*time.Millisecond, time.Millisecond, 4*time.Millisecond
		t.Overflow, t.Trim = time.Millisecond/2, time.Millisecond
	}
}

// force makes a step that acts on the library.
func force(s step, t rdmanet.Transport) {
	switch s.Op {
	case opDrain:
		rdmanet.Drain(t)
	case opResume:
		rdmanet.Resume(t)
	case opLimit:
		used, _ := process.Rings.Usage()
		process.Rings.SetLimit(used + settings.Size(s.Arg))
	default:
		time.Sleep(time.Duration(s.Arg) * time.Millisecond)
	}
}

// simulate returns two devices that the program's seed shapes. Their rings draw on the
// process's budget, so that a stream which returns may get another size.
func simulate(t testing.TB, p program, background bool) *testnet.Network {
	s := testnet.SimSettings()
	if s.RingSize = settings.Size(p.ring); background {
		s.Upgrade = settings.InBackground
	}
	fabric := sim.Start(t, sim.Seeded(p.seed))
	dialing, listening := testnet.SimTransport(fabric.NewDevice()), testnet.SimTransport(fabric.NewDevice())
	dialing.Rings, listening.Rings = process.Rings, process.Rings
	n := testnet.Between(dialing, listening, s)
	return &n
}

// memory is what has become of this process's rings between the steps of a run.
type memory struct {
	used         settings.Size
	grew, shrank bool
}

func (r *run) noteMemory() {
	m := &r.memory
	used, _ := process.Rings.Usage()
	if m.used != 0 && !r.ends[sideA].closed && !r.ends[sideB].closed {
		m.grew, m.shrank = m.grew || used > m.used, m.shrank || m.grew && used < m.used
	}
	m.used = used
}

// coverage counts the programs in which something has happened in this process.
type coverage map[string]int

func (c coverage) add(r *run, before, after rdmanet.Statistics) {
	was, is := before.Transports[r.network.transport], after.Transports[r.network.transport]
	for event, happened := range map[string]bool{
		"bytes on a link": is.BytesRead+is.BytesWritten > was.BytesRead+was.BytesWritten,
		"a move to TCP":   !maps.Equal(before.Moves, after.Moves),
		"a return":        is.Returns > was.Returns,
		"an overflow":     after.OverflowRead+after.OverflowWritten > before.OverflowRead+before.OverflowWritten,
		"memory drawn":    r.memory.grew,
		"memory let go":   r.memory.shrank,
	} {
		count := c[event]
		if happened {
			count++
		}
		c[event] = count
	}
}

// check fails a long run that has never met one of the events. With the usual times, as in the
// guests, few programs last until a return.
func (c coverage) check(t *testing.T, n network, programs uint64) {
	for _, event := range slices.Sorted(maps.Keys(c)) {
		t.Logf("%6d programs had %s", c[event], event)
		if programs >= 1000 && !lab.Emulated() || programs >= 30 && event == "bytes on a link" {
			assert.NotZero(t, c[event], "no program on %v had %s", n.transport, event)
		}
	}
}
