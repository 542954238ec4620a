package differential

import (
	"cmp"
	"flag"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/rdmanet"
)

// No flag reaches a test in the guests, so these variables give three of them their defaults.
const (
	envPrograms = "RDMANET_TEST_PROGRAMS"
	envSeed     = "RDMANET_TEST_SEED"
	envProgram  = "RDMANET_TEST_PROGRAM"
)

var (
	programs   = flag.Uint64("programs", numberIn(envPrograms), "number of programs for each network, or 0 for its quick share")
	firstSeed  = flag.Uint64("seed", numberIn(envSeed), "seed of the first program")
	oneProgram = flag.String("program", os.Getenv(envProgram), "run this program, as a failure prints it, in place of each generated one")
	failures   = flag.Int("failures", 1, "end a test after this many programs have failed")
	patience   = flag.Duration("patience", 30*time.Second, "how long a call that must return may take")
	shrinkTime = flag.Duration("shrink", time.Minute, "how long to search for a smaller program")
)

func numberIn(variable string) uint64 {
	return must(strconv.ParseUint(cmp.Or(os.Getenv(variable), "0"), 10, 64))
}

func TestMain(m *testing.M) { lab.Main(m, map[string]lab.Role{"peer": servePeer}) }

// TestReference shows that the tester allows all that kernel TCP does.
func TestReference(t *testing.T) { onLoopback(t, kernelTCP(false), 40) }

func TestSharedMemory(t *testing.T) { onLoopback(t, accelerated(rdmanet.SharedMemory), 80) }

func TestSimulator(t *testing.T) {
	n := accelerated(rdmanet.RDMA)
	n.oneProcess, n.simulated = true, true
	onLoopback(t, n, 80)
}

func TestBackground(t *testing.T) {
	t.Run("shm", func(t *testing.T) { onLoopback(t, inBackground(rdmanet.SharedMemory), 80) })
	t.Run("sim", func(t *testing.T) {
		n := inBackground(rdmanet.RDMA)
		n.oneProcess, n.simulated = true, true
		onLoopback(t, n, 60)
	})
}

// TestPlainPeer has package net at one end. A program says which end dials.
func TestPlainPeer(t *testing.T) {
	for _, ours := range sides {
		t.Run("ours-"+ours.String(), func(t *testing.T) {
			n := kernelTCP(false)
			n.stacks[ours] = stack{Transport: rdmanet.SharedMemory}
			onLoopback(t, n, 30)
		})
	}
}

func TestRDMAPrograms(t *testing.T) {
	here, there := lab.RDMAHosts(t)
	check(t, accelerated(rdmanet.RDMA), here, there, 60)
}

func TestRDMAProgramsInBackground(t *testing.T) {
	here, there := lab.RDMAHosts(t)
	check(t, inBackground(rdmanet.RDMA), here, there, 30)
}

func onLoopback(t *testing.T, n network, quickShare uint64) {
	check(t, n, lab.Loopback(), lab.Loopback(), quickShare)
}

// check compares a network with kernel TCP.
func check(t *testing.T, n network, here, there lab.Host, quickShare uint64) {
	leak.Check(t)
	tr := newTester(t, n, here, there)
	count := cmp.Or(*programs, quickShare)
	uses := map[string]int{}
	var calls, exact, failed int
	before := rdmanet.Stats().Transports[n.transport]
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		p := generate(seed)
		if *oneProgram != "" {
			var err error
			p, err = parse(seed, *oneProgram)
			require.NoError(t, err)
		}
		found := tr.try(p, tr.patience)
		if found.failure != nil {
			t.Logf("seed %d fails, and is being shrunk: %s", seed, found.failure.detail)
			t.Error(tr.report(found, tr.shrink(found)))
			if failed++; failed >= *failures {
				return
			}
			continue
		}
		for _, name := range found.ours.used {
			uses[name]++
		}
		for i, r := range found.ours.records {
			if r.returned {
				calls++
			}
			if r.exact && found.reference.records[i].exact {
				exact++
			}
		}
	}
	t.Logf("%d programs from seed %d agree: %d calls, of which %d had only one possible result", count-uint64(failed), *firstSeed, calls, exact)
	if n.beginsOn() != n.transport && count >= quickShare {
		upgrades := rdmanet.Stats().Transports[n.transport].Upgrades - before.Upgrades
		t.Logf("%d ends in this process came to %v", upgrades, n.transport)
		require.NotZero(t, upgrades)
	}
	if n.transport != rdmanet.TCP {
		for _, d := range differences {
			t.Logf("%6d calls needed %q. %s", uses[d.name], d.name, d.reason)
		}
	}
}
