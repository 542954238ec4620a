package production

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

var trickleCount = flag.Int("trickle", 0, "number of connections whose memory to measure, with a limit on the time to give it back")

// shareKiB returns what the processes have resident, with a page that they share counted once,
// and the part of that which is shared memory.
func shareKiB(t *testing.T, processes ...*lab.Process) (all, shared int) {
	for _, p := range processes {
		rollup, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", p.Pid()))
		require.NoError(t, err)
		var anon, shmem int
		for line := range strings.Lines(string(rollup)) {
			_, _ = fmt.Sscanf(line, "Pss_Anon: %d", &anon)
			_, _ = fmt.Sscanf(line, "Pss_Shmem: %d", &shmem)
		}
		require.Positive(t, anon)
		all, shared = all+anon+shmem, shared+shmem
	}
	return all, shared
}

// The figures include the server's goroutine and buffer of 4 KiB for each connection. The race
// detector multiplies the heap, so under it only the rings are judged.
func TestMemoryFollowsTheBytesInFlight(t *testing.T) {
	const trickleKiB, idleKiB, trickleRingsKiB, idleRingsKiB, bursts = 96, 32, 40, 4, 20
	n := max(*trickleCount, 200)
	require.Equal(t, n, fitting(t, n))
	server, address := startEcho(t, lab.Loopback(), lab.Options{Env: patient})
	client := startCrowd(t, lab.Loopback(), address, lab.Options{Env: patient})
	do := func(command ...any) { require.Equal(t, "ok", ask(t, client, fmt.Sprint(command...))) }
	collect := func() { usageOf(t, client); usageOf(t, server) }
	collect() // the first makes the collector's own tables
	empty, _ := shareKiB(t, client, server)
	// settle waits until the rings are within their bound. Garbage counts unless the connections are idle.
	settle := func(state string, idle bool, mostKiB, mostRingsKiB int) {
		began := time.Now()
		eventually(func() bool { _, rings := shareKiB(t, client, server); return rings <= n*mostRingsKiB })
		took := time.Since(began)
		if idle {
			collect()
		}
		all, rings := shareKiB(t, client, server)
		t.Logf("%d connections, %s: %.1f KiB each, %.1f of it in rings, after %v",
			n, state, float64(all-empty)/float64(n), float64(rings)/float64(n), took.Round(time.Millisecond))
		assert.LessOrEqual(t, rings, n*mostRingsKiB, state)
		if *trickleCount > 0 {
			assert.Less(t, took, 5*time.Second, state)
		}
		if !underRace() && *trickleCount > 0 { // the processes' first megabytes outweigh a few connections
			assert.LessOrEqual(t, all-empty, n*mostKiB, state)
		}
	}

	do("dial ", n)
	require.Equal(t, n, count(t, client, "shm"), ask(t, client, "kinds"))
	do("trickle 2")
	settle("idle after two messages", true, idleKiB, idleRingsKiB)

	do("trickle 20")
	_, rings := shareKiB(t, client, server)
	assert.LessOrEqual(t, rings, n*trickleRingsKiB, "before any is given back")
	settle("trickling", false, trickleKiB, trickleRingsKiB)

	do("burst ", max(bursts, n/10))
	_, rings = shareKiB(t, client, server)
	t.Logf("%d MiB in rings after the burst", rings>>10)
	settle("idle after a burst", true, idleKiB, idleRingsKiB)
	for _, p := range []*lab.Process{client, server} {
		assert.Equal(t, fmt.Sprint(n, 0, 0), ask(t, p, "open"))
	}
}
