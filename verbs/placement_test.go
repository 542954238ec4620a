package verbs_test

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/verbs"
)

func TestRDMAPlacementChoosesTheQueue(t *testing.T) {
	roomForThree := func(*verbs.Context, netip.AddrPort) (verbs.Place, error) { return verbs.Place{Queue: 9, Room: 3}, nil }
	for name, c := range map[string]struct {
		placement verbs.Placement
		polling   bool
		want      []int // for each endpoint, the first one on its queue
	}{
		"Separate":      {want: []int{0, 1, 2, 3}},
		"Shared":        {placement: verbs.SharedQueues(2), want: []int{0, 1, 0, 1}},
		"SharedPolling": {placement: verbs.SharedQueues(1), polling: true, want: []int{0, 0, 0, 0}},
		"Custom":        {placement: roomForThree, want: []int{0, 0, 0, 3}},
		"NearDevice":    {placement: verbs.NearDevice(verbs.SharedQueues(3)), want: []int{0, 1, 2, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t)
			_, l := b.group(verbs.GroupConfig{Placement: c.placement, Polling: c.polling})
			dialer := keep(verbs.NewGroup(verbs.GroupConfig{}))(b)
			var clients, servers [4]*peer
			first := make(map[*verbs.CompletionQueue]int)
			for i := range clients {
				clients[i], servers[i] = b.link(dialer, l)
				queue := verbs.CompletionQueueOf(servers[i].Endpoint)
				if _, ok := first[queue]; !ok {
					first[queue] = i
				}
				assert.Equal(t, c.want[i], first[queue])
			}
			// A failure on a queue leaves its other endpoints alone.
			servers[0].post(servers[0].aim(verbs.OpRead, servers[0].mem, clients[0].region, 1))
			require.Error(t, servers[0].ended())
			require.NoError(t, servers[0].Close())
			var talkers tasks.Group
			for i := 1; i < len(clients); i++ {
				talkers.Go(func() {
					for round := range 10 {
						clients[i].tell(servers[i], byte(20*i+round))
						servers[i].tell(clients[i], byte(20*i+10+round))
					}
				})
			}
			talkers.Wait()
		})
	}
}

func TestRDMAPlacementErrorsFailTheConnection(t *testing.T) {
	b := newBench(t)
	_, l := b.group(verbs.GroupConfig{})
	dial := func(p verbs.Placement) error {
		_, err := keep(verbs.NewGroup(verbs.GroupConfig{Placement: p}))(b).Dial(b.ctx(), l.Addr(), verbs.EndpointConfig{})
		return err
	}
	errFull := errors.New("full")
	assert.ErrorIs(t, dial(func(device *verbs.Context, remote netip.AddrPort) (verbs.Place, error) {
		assert.NotEmpty(t, device.Name())
		assert.Equal(t, l.Addr(), remote)
		return verbs.Place{}, errFull
	}), errFull)
	assert.ErrorIs(t, dial(verbs.SharedQueues(0)), syscall.EINVAL)
	assert.ErrorContains(t, dial(func(*verbs.Context, netip.AddrPort) (verbs.Place, error) {
		return verbs.Place{CPUs: []verbs.CPU{60000}}, nil
	}), "name one that this process may use")
}

func TestRDMAKeysCrossConnectionsOnlyInASharedDomain(t *testing.T) {
	b := newBench(t)
	for _, shared := range []bool{false, true} {
		g, l := b.group(verbs.GroupConfig{SharedDomain: shared})
		_, owner := b.link(g, l)
		stranger, _ := b.link(g, l)
		copy(owner.mem, seeded(1, half))
		stranger.post(stranger.aim(verbs.OpRead, stranger.mem, owner.region, 0))
		_, err := stranger.Next(stranger.ctx)
		if shared {
			require.NoError(t, err)
			assert.Equal(t, owner.mem, stranger.mem)
		} else {
			assert.ErrorIs(t, err, verbs.StatusRemoteAccess)
		}
	}
}
