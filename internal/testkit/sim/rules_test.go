package sim_test

import (
	"math"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/sim"
)

func TestBadRequestFailsTheQueuePairAndWritesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		rule  sim.Rule
		spoil func(s *rc.Send, a, other *end)
	}{
		"unregistered data":       {sim.OutOfRange, func(s *rc.Send, _, _ *end) { s.Data = make([]byte, 8) }},
		"key of another region":   {sim.OutOfRange, func(s *rc.Send, a, _ *end) { s.Key = a.inKeys.Local }},
		"no local key":            {sim.UnknownKey, func(s *rc.Send, _, _ *end) { s.Key = 0 }},
		"another's local key":     {sim.ForeignKey, func(s *rc.Send, _, o *end) { s.Data, s.Key = o.out[:8], o.outKeys.Local }},
		"local key as remote key": {sim.UnknownKey, func(s *rc.Send, a, _ *end) { s.RemoteKey = rc.RemoteKey(a.peer.inKeys.Local) }},
		"another's remote key":    {sim.ForeignKey, func(s *rc.Send, _, o *end) { s.Remote, s.RemoteKey = o.inKeys.Addr, o.inKeys.Remote }},
		"no right to write":       {sim.MissingRights, func(s *rc.Send, a, _ *end) { s.Remote, s.RemoteKey = a.peer.outKeys.Addr, a.peer.outKeys.Remote }},
		"before the region":       {sim.OutOfRange, func(s *rc.Send, _, _ *end) { s.Remote-- }},
		"one byte past its end":   {sim.OutOfRange, func(s *rc.Send, a, _ *end) { s.Remote += rc.RemoteAddr(len(a.in) - 7) }},
		"an address that wraps":   {sim.OutOfRange, func(s *rc.Send, _, _ *end) { s.Remote = math.MaxUint64 - 3 }},
		"immediate, no receive":   {sim.ReceiverNotReady, func(s *rc.Send, _, _ *end) { s.Op = rc.OpWriteImmediate }},
		"message, no receive":     {sim.ReceiverNotReady, func(s *rc.Send, _, _ *end) { s.Op = rc.OpSend }},
	} {
		t.Run(name, func(t *testing.T) {
			onRig(t, 1, func(t *testing.T, r *rig) {
				a, b := r.connect()
				_, other := r.connect()
				s := a.write(8)
				c.spoil(&s, a, other)
				require.NoError(t, a.post(s, a.write(8)))
				a.net.Settle()
				r.requireViolation(c.rule)
				assert.ErrorContains(t, a.failure(), string(c.rule))
				assert.Equal(t, make([]byte, len(b.in)), b.in)
				assert.Equal(t, make([]byte, len(b.in)), other.in)
			})
		})
	}
}

func TestBadCallsAreViolations(t *testing.T) {
	for name, c := range map[string]struct {
		rule sim.Rule
		call func(r *rig, a *end)
	}{
		"inline past the limit": {sim.InlineTooLong, func(_ *rig, a *end) {
			s := a.write(inline + 1)
			s.Inline = true
			_ = a.post(s)
		}},
		"message longer than its receive": {sim.OutOfRange, func(_ *rig, a *end) {
			_ = a.peer.PostReceives(2, a.peer.in[:16], a.peer.inKeys.Local)
			_ = a.post(rc.Send{Op: rc.OpSend, Data: a.out[:9], Key: a.outKeys.Local})
		}},
		"one receive for two requests": {sim.ReceiverNotReady, func(_ *rig, a *end) {
			_ = a.peer.PostReceives(1, nil, 0)
			_ = a.post(notify(1), notify(2))
		}},
		"too many receives":        {sim.ReceiveQueueOverrun, func(_ *rig, a *end) { _ = a.PostReceives(depth+1, nil, 0) }},
		"unregistered receives":    {sim.OutOfRange, func(_ *rig, a *end) { _ = a.PostReceives(1, make([]byte, 8), a.inKeys.Local) }},
		"unequal receives":         {sim.BadArgument, func(_ *rig, a *end) { _ = a.PostReceives(2, a.in[:7], a.inKeys.Local) }},
		"no memory":                {sim.BadArgument, func(_ *rig, a *end) { _, _ = a.Register(a.in[:0], rc.LocalAccess) }},
		"unknown operation":        {sim.BadArgument, func(_ *rig, a *end) { _ = a.post(rc.Send{Op: 9}) }},
		"queues of no depth":       {sim.BadArgument, func(r *rig, a *end) { _, _ = r.resolve(serverAddr).Create(rc.Depth{}, a) }},
		"send before Establish":    {sim.WrongState, func(r *rig, _ *end) { _ = r.create(r.resolve(serverAddr)).post(notify(1)) }},
		"receive before Create":    {sim.WrongState, func(r *rig, _ *end) { _ = r.resolve(serverAddr).PostReceives(1, nil, 0) }},
		"Poll before Create":       {sim.WrongState, func(r *rig, _ *end) { r.resolve(serverAddr).Poll() }},
		"Establish twice":          {sim.WrongState, func(r *rig, a *end) { _ = a.Establish(r.t.Context(), nil) }},
		"Reject after Establish":   {sim.WrongState, func(_ *rig, a *end) { a.peer.Reject(reason.Busy) }},
		"Reject by the dialer":     {sim.WrongState, func(r *rig, _ *end) { r.resolve(serverAddr).Reject(reason.Busy) }},
		"send after Destroy":       {sim.UseAfterDestroy, func(_ *rig, a *end) { a.destroy(); _ = a.post(notify(1)) }},
		"Destroy twice":            {sim.UseAfterDestroy, func(_ *rig, a *end) { a.destroy(); a.Destroy() }},
		"Waiting that never began": {sim.Unbalanced, func(_ *rig, a *end) { a.Waiting(false) }},
	} {
		t.Run(name, func(t *testing.T) {
			onRig(t, 1, func(_ *testing.T, r *rig) {
				a, _ := r.connect()
				c.call(r, a)
				r.requireViolation(c.rule)
			})
		})
	}
}

func TestSendsHoldTheirSlotsUntilASignalledOneIsPolled(t *testing.T) {
	onRig(t, 1, func(t *testing.T, r *rig) {
		a, _ := r.ready()
		a.Polling(true)
		defer a.Polling(false)
		require.NoError(t, a.post(a.write(1), notify(1), a.write(1), a.write(1)))
		a.net.Settle()
		require.Error(t, a.post(a.write(1)))
		r.requireViolation(sim.SendQueueOverrun)

		a.Poll()
		require.NoError(t, a.post(a.write(1), a.write(1)))
		a.net.Settle()
		a.Poll()
		require.Error(t, a.post(a.write(1)))
		r.requireViolation(sim.SendQueueOverrun)
	})
}

func TestRepostingBeforePollingOverrunsTheCompletionQueue(t *testing.T) {
	onLazyRig(t, 1, time.Hour, func(t *testing.T, r *rig) {
		a, b := r.ready()
		require.NoError(t, a.post(notify(1)))
		a.net.Settle()
		require.Error(t, b.PostReceives(1, nil, 0))
		r.requireViolation(sim.CompletionQueueOverrun)
		b.Poll()
		require.NoError(t, b.PostReceives(1, nil, 0))
	})
}

func TestConcurrentPostingIsCaught(t *testing.T) {
	onRig(t, 1, func(_ *testing.T, r *rig) {
		a, _ := r.connect()
		var posters tasks.Group
		for range 4 {
			posters.Go(func() {
				for range 2000 {
					_ = a.post()
				}
			})
		}
		posters.Wait()
		r.requireViolation(sim.ConcurrentPost)
	})
}

func TestUnmappingRegisteredMemoryIsCaught(t *testing.T) {
	if runtime.GOOS != "linux" && runtime.GOOS != "darwin" {
		t.Skip("pages may come from the Go heap here")
	}
	for name, use := range map[string]func(a *end, s rc.Send){
		"by a send":  func(a *end, s rc.Send) { _ = a.post(s); a.net.Settle() },
		"by Destroy": func(a *end, _ rc.Send) { a.destroy() },
	} {
		t.Run(name, func(t *testing.T) {
			onRig(t, 1, func(t *testing.T, r *rig) {
				a, _ := r.connect()
				mem, err := link.MapPages(os.Getpagesize())
				require.NoError(t, err)
				keys, err := a.Register(mem, rc.LocalAccess)
				require.NoError(t, err)
				s := a.write(8)
				s.Data, s.Key = mem[:8], keys.Local
				link.UnmapPages(mem)
				use(a, s)
				r.requireViolation(sim.Unmapped)
				a.destroy()
				r.net.TakeViolations()
			})
		})
	}
}

func TestCloseReportsViolationsAndLeaks(t *testing.T) {
	n := sim.New(sim.Seeded(1))
	qp, err := n.NewDevice().Resolve(t.Context(), serverAddr.Addr(), serverAddr, options)
	require.NoError(t, err)
	qp.Poll()
	err = n.CloseWithin(time.Millisecond)
	assert.ErrorContains(t, err, string(sim.WrongState))
	assert.ErrorContains(t, err, "leak: 1 queue pairs")
}
