package production

import (
	"flag"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

var (
	scale     = flag.Int("scale", 0, "number of connections whose cost to compare with that of 1,000")
	crowdSize = flag.Int("crowd", 0, "number of connections from one process that must all be accelerated")
)

// The costs of one connection. Times are processor time, of both processes together.
var costNames = [...]string{"dial (µs)", "64 B echo (µs)", "client, resident (KiB)", "server, resident (KiB)"}

type costs [len(costNames)]float64

// fitting raises RLIMIT_NOFILE for n connections, or returns how many fit as it is.
func fitting(t *testing.T, n int) int {
	const spare = 100
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	need := uint64(n + spare)
	if limit.Max >= need || syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: need, Max: need}) == nil {
		return n
	}
	fits := int(limit.Max - spare)
	t.Logf("RLIMIT_NOFILE cannot be raised from %d to %d: using %d connections, not %d", limit.Max, need, fits, n)
	return fits
}

func costsAt(t *testing.T, n int) costs {
	server, address := startEcho(t, lab.Loopback(), lab.Options{Env: patient})
	client := startCrowd(t, lab.Loopback(), address, lab.Options{Env: patient})
	look := func() [2]usage { return [2]usage{usageOf(t, client), usageOf(t, server)} }
	timed := func(command string) float64 {
		before := look()
		require.Equal(t, "ok", ask(t, client, command))
		after := look()
		spent := after[0].cpu - before[0].measured + after[1].cpu - before[1].measured
		return spent.Seconds() * 1e6 / float64(n)
	}
	empty := look()
	dial := timed(fmt.Sprint("dial ", n))
	require.Equal(t, n, count(t, client, "shm"), ask(t, client, "kinds"))
	echo := timed("echo 64")

	require.Equal(t, "ok", ask(t, client, "echo 70000")) // which touches pages that idle rings give back
	require.Equal(t, "ok", ask(t, client, "wait"))
	time.Sleep(2500 * time.Millisecond)
	idle := look()
	resident := func(side int) float64 { return float64(idle[side].residentKiB-empty[side].residentKiB) / float64(n) }
	return costs{dial, echo, resident(0), resident(1)}
}

func TestACrowdFromOneProcessIsAllAccelerated(t *testing.T) {
	if *crowdSize == 0 {
		t.Skip("takes long: make soak runs it")
	}
	n := *crowdSize
	require.Equal(t, n, fitting(t, n))
	server, address := startEcho(t, lab.Loopback(), lab.Options{Env: patient})
	client := startCrowd(t, lab.Loopback(), address, lab.Options{Env: patient})
	require.Equal(t, "ok", ask(t, client, fmt.Sprint("dial ", n)))
	require.Equal(t, "ok", ask(t, client, "echo 1000"))
	for _, p := range []*lab.Process{client, server} {
		assert.Equal(t, fmt.Sprint(n, 0, 0), ask(t, p, "open"), ask(t, client, "kinds"))
		assert.Equal(t, "0", ask(t, p, "besides shm"), "bytes that went by TCP")
		u := usageOf(t, p)
		t.Logf("%d connections: %d descriptors, %d mappings, %d goroutines, %d MiB resident", n, u.descriptors, u.mappings, u.goroutines, u.residentKiB>>10)
	}
}

func TestCostPerConnectionIsFlat(t *testing.T) {
	if *scale == 0 {
		t.Skip("compares times: make soak runs it")
	}
	const rounds = 3
	counts := [2]int{1000, fitting(t, *scale)}
	var samples [len(counts)][len(costNames)][]float64
	for range rounds {
		for i, n := range counts {
			t.Run(fmt.Sprint(n), func(t *testing.T) {
				for j, cost := range costsAt(t, n) {
					samples[i][j] = append(samples[i][j], cost)
				}
			})
		}
	}
	require.False(t, t.Failed())
	for j, name := range costNames {
		few, many := slices.Sorted(slices.Values(samples[0][j])), slices.Sorted(slices.Values(samples[1][j]))
		t.Logf("%s: %.1f at %d, %.1f at %d", name, few, counts[0], many, counts[1])
		assert.Less(t, many[rounds/2], 1.5*few[rounds/2], name)
	}
}
