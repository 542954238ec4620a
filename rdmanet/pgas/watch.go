package pgas

import (
	"fmt"
	"sync/atomic"

	"github.com/go-rdma/rdma/rdmanet/rma"
)

// beats is how many make up the timeout. Counting them, and not the time, keeps a
// job that was suspended as a whole from finding all its ranks lost.
const beats = 8

func answerPing(e *rma.Endpoint, _ []byte) { _ = e.SendActive(handlePong, nil, nil) }

// watch pings the ranks that this one depends on, and gives up on those that do not answer.
func (g *Group) watch() {
	for sleep(g.ctx, g.settings.Timeout/beats) == nil {
		for _, p := range g.peers.inUse() {
			g.beat(p.rank, p.endpoint, &p.silence)
		}
		for _, s := range g.sessions.retiring() {
			if !g.beat(s.from, s.endpoint, &s.silence) {
				s.stop()
			}
		}
	}
}

// beat reports whether the rank is still there. An answer sets silence to zero.
func (g *Group) beat(rank Rank, e *rma.Endpoint, silence *atomic.Int32) bool {
	n := silence.Add(1)
	if n == 1 {
		_ = e.SendActive(handlePing, nil, nil)
	} else if n > beats {
		_ = g.peers.lose(&LostError{Rank: rank, cause: fmt.Errorf("it has not answered for %v", g.settings.Timeout)})
	}
	return n <= beats
}

func (ps *peers) inUse() (all []*peer) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for p := range ps.all {
		if p.endpoint != nil && (p.users > 0 || p.usedAt != p.seenAt) {
			p.seenAt, all = p.usedAt, append(all, p)
		}
	}
	return all
}
