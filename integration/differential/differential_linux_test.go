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

func TestMain(m *testing.M) {
	hasten()
	lab.Main(m, map[string]lab.Role{"peer": servePeer})
}

// TestReference shows that the tester allows all that kernel TCP does.
func TestReference(t *testing.T) { onLoopback(t, kernelTCP(false), 40) }

func TestSharedMemory(t *testing.T) { onLoopback(t, accelerated(rdmanet.SharedMemory), 80) }

func TestSimulator(t *testing.T) { onLoopback(t, simulated(accelerated(rdmanet.RDMA)), 80) }

func TestBackground(t *testing.T) {
	t.Run("shm", func(t *testing.T) { onLoopback(t, inBackground(rdmanet.SharedMemory), 80) })
	t.Run("sim", func(t *testing.T) { onLoopback(t, simulated(inBackground(rdmanet.RDMA)), 60) })
}

// TestRarePrograms runs those that only one seed in thousands makes.
func TestRarePrograms(t *testing.T) {
	leak.Check(t)
	for _, n := range []network{accelerated(rdmanet.SharedMemory), simulated(accelerated(rdmanet.RDMA))} {
		tr := newTester(t, n, lab.Loopback(), lab.Loopback())
		for seed, text := range []string{
			"ring=64 B.Close() A.Write(253)",
			"ring=4096 A.Write(159141) A.Close() B.Write(4617)",
			"ring=65536 A.Write(1) B.Write(131071) B.Write(65537) B.Read(1) B.Close() A.WriteUntilError()",
			"ring=4096 dialer=B A.Write(1) B.Read(1) B.Write(926828) B.Close() B.SetLinger() A.CloseWrite() A.Sleep(100) A.ReadFull(999999)",
			"B.Write(1200000) B.Close() A.Write(815525) A.Write(77)",
			"B.ReadFull(76134) B.RawWrite(397695) A.Write(105974) A.SetLinger() A.Close() B.RawWrite(26) B.Write()",
		} {
			p, err := parse(uint64(seed), text)
			require.NoError(t, err)
			if found := tr.try(p, tr.patience); found.failure != nil {
				t.Error(tr.report(found, found))
			}
		}
	}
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
	forced := coverage{}
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		p := generate(seed)
		if *oneProgram != "" {
			var err error
			p, err = parse(seed, *oneProgram)
			require.NoError(t, err)
		}
		before := rdmanet.Stats()
		found := tr.try(p, tr.patience)
		forced.add(found.ours, before, rdmanet.Stats())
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
	if n.transport != rdmanet.TCP {
		forced.check(t, n, count)
		for _, d := range differences {
			t.Logf("%6d calls needed %q. %s", uses[d.name], d.name, d.reason)
		}
	}
}
