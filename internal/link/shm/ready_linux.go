package shm

import (
	"math/bits"
	"time"

	"github.com/go-rdma/rdma/internal/atomics"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/spin"
	"github.com/go-rdma/rdma/internal/wire"
)

// ring puts the sleeper in the peer's ready set. That takes no doorbell while its word has
// news which the peer has yet to take, or the peer is awake. The peer says that it is not before
// it sweeps once more, and this side sets the bit before it looks, so one of the two sees the other.
func (d *driver) ring(c link.Counter) {
	s, word, bit := d.arena.session, d.place.slot/linksPerWord, 2*(d.place.slot%linksPerWord)+uint32(c)
	if atomics.OrUint64(&d.chunk.ready[word][1-s.role].Uint64, 1<<bit) == 0 && d.chunk.awake[1-s.role].Load() == 0 {
		s.Send(wire.Message{Kind: wire.Doorbell, Link: wire.LinkID(d.chunk.id), Count: word, Position: uint64(time.Now().UnixNano())})
	}
}

// answer takes a doorbell, which says when it was rung.
func (a *arena) answer(m wire.Message) {
	a.mu.Lock()
	if id, word := uint64(m.Link), uint64(m.Count); id < uint64(len(a.chunks)) && word < uint64(len(a.chunks[id].ready)) {
		a.chunks[id].wake(int(word), a.session.role)
	}
	a.mu.Unlock()
	spin.Woke(a, time.Since(time.Unix(0, int64(m.Position))))
}

// Watched implements [spin.Source].
func (a *arena) Watched(on bool) {
	var awake uint64
	if on {
		awake = 1
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, c := range a.chunks {
		c.awake[a.session.role].Store(awake)
	}
}

// Sweep implements [spin.Source].
func (a *arena) Sweep() (woke bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, c := range a.chunks {
		for word := range words(c.used) {
			if c.ready[word][a.session.role].Load() != 0 && c.wake(word, a.session.role) {
				woke = true
			}
		}
	}
	return woke
}

// wake wakes the sleepers in a word of the ready set, and reports whether there were any.
func (c *chunk) wake(word int, r role) (woke bool) {
	for news := c.ready[word][r].Swap(0); news != 0; news &= news - 1 {
		bit := bits.TrailingZeros64(news)
		if slot := word*linksPerWord + bit/2; slot < len(c.links) {
			if d := c.links[slot].Load(); d != nil {
				if w := d.sleepers[bit%2].Load(); w != nil {
					w.Wake()
					woke = true
				}
			}
		}
	}
	return woke
}
