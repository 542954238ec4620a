package shm

import (
	"math/bits"
	"time"

	"github.com/go-rdma/rdma/internal/atomics"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/spin"
	"github.com/go-rdma/rdma/internal/wire"
)

// The bits of a side's awake word. While either is set, it will sweep the chunk's ready words.
const (
	watched = 1 << iota // by its poller
	rung                // a doorbell is on its way; the peer sets this one
)

// bit is the counter's place in the chunk's ready words.
func (d *driver) bit(c link.Counter) uint32 { return 2*d.place.slot + uint32(c) }

func (d *driver) setWaker(c link.Counter, w link.Waker) {
	d.arena.mu.Lock()
	defer d.arena.mu.Unlock()
	d.wakers[c], d.chunk.wakers[d.bit(c)] = w, w
}

// ring puts the sleeper in the peer's ready set. That takes no doorbell while its word has news
// which the peer has yet to take, or the peer is awake. The peer clears a bit of its awake word before
// it sweeps once more, and this side posts the news before it looks, so one of the two sees the other.
// If this process is stopped between setting rung and sending, the chunk's news waits until it goes on.
func (d *driver) ring(c link.Counter) {
	bit, peer := d.bit(c), 1-d.role
	if atomics.OrUint64(&d.chunk.ready[bit/bitsPerWord][peer].Uint64, 1<<(bit%bitsPerWord)) != 0 {
		return
	}
	if awake := &d.chunk.awake[peer]; awake.Load() == 0 && awake.CompareAndSwap(0, rung) {
		d.arena.session.Send(wire.Message{Kind: wire.Doorbell, Link: wire.LinkID(d.chunk.id), Position: uint64(time.Now().UnixNano())})
	}
}

// answer takes a doorbell, which says when it was rung.
func (a *arena) answer(m wire.Message) {
	a.mu.Lock()
	if id := uint64(m.Link); id < uint64(len(a.chunks)) {
		a.chunks[id].awake[a.session.role].And(^uint64(rung)) // first, so that news which the sweep misses rings again
		a.chunks[id].sweep(a.session.role)
	}
	a.mu.Unlock()
	spin.Woke(a, time.Since(time.Unix(0, int64(m.Position))))
}

// Watched implements [spin.Source].
func (a *arena) Watched(on bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, c := range a.chunks {
		if awake := &c.awake[a.session.role]; on {
			awake.Or(watched)
		} else {
			awake.And(^uint64(watched))
		}
	}
}

// Sweep implements [spin.Source].
func (a *arena) Sweep() (woke bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, c := range a.chunks {
		if c.sweep(a.session.role) {
			woke = true
		}
	}
	return woke
}

// sweep wakes the sleepers in the ready set, and reports whether it had any news.
func (c *chunk) sweep(r role) (woke bool) {
	for word := range words(c.used) {
		if c.ready[word][r].Load() == 0 {
			continue
		}
		for news := c.ready[word][r].Swap(0); news != 0; news &= news - 1 {
			c.wakers[word*bitsPerWord+bits.TrailingZeros64(news)].Wake()
		}
		woke = true
	}
	return woke
}
