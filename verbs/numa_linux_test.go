package verbs_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/verbs"
)

// deviceOn stands in for a card, since Soft-RoCE belongs to no node.
func deviceOn(t *testing.T, node string) *verbs.Context {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(dir, "device"), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "device", "numa_node"), []byte(node+"\n"), 0o600))
	return verbs.ContextAt(dir)
}

func TestNearDeviceNeedsANode(t *testing.T) {
	place, err := verbs.NearDevice(nil)(deviceOn(t, "-1"), netip.AddrPort{})
	require.NoError(t, err)
	assert.Zero(t, place)
	_, err = verbs.NearDevice(nil)(deviceOn(t, "60000"), netip.AddrPort{})
	assert.ErrorContains(t, err, "needs sysfs")
}

func TestRDMANearDevicePinsPollerAndMemory(t *testing.T) {
	lab.Guests(t) // a container may not bind memory
	eachWait(t, func(b *bench, config verbs.GroupConfig) {
		t := b.t
		place, err := verbs.NearDevice(nil)(deviceOn(t, "0"), netip.AddrPort{})
		require.NoError(t, err)
		require.NotEmpty(t, place.CPUs)
		place.CPUs = place.CPUs[len(place.CPUs)-1:]
		config.Placement = func(*verbs.Context, netip.AddrPort) (verbs.Place, error) { return place, nil }
		_, l := b.group(config)

		const rounds = 5
		threads := make(chan int, rounds)
		c, s := b.meet(keep(verbs.NewGroup(verbs.GroupConfig{}))(b), l, verbs.EndpointConfig{}, verbs.EndpointConfig{
			Handler: func(*verbs.Endpoint, verbs.Completion) { threads <- unix.Gettid() },
		})
		client, server := b.peer(c), b.peer(s)
		seen := make(map[int]unix.CPUSet)
		for range rounds {
			server.post(server.aim(verbs.OpWrite, server.mem, client.region, 0))
			select {
			case thread := <-threads:
				var set unix.CPUSet
				require.NoError(t, unix.SchedGetaffinity(thread, &set))
				seen[thread] = set
			case <-server.ctx.Done():
				require.FailNow(t, "no completion")
			}
		}
		require.Len(t, seen, 1)
		var want unix.CPUSet
		want.Set(int(place.CPUs[0]))
		for _, set := range seen {
			assert.Equal(t, want, set)
		}

		policies, err := os.ReadFile("/proc/self/numa_maps")
		require.NoError(t, err)
		assert.Contains(t, string(policies), fmt.Sprintf("%x bind:0 ", server.region.RemoteAddr()))
	})
}
