package rma

import (
	"context"
	"fmt"
	"sync"

	"github.com/go-rdma/rdma/internal/fabric/rc"
)

// exposure is a region as its owner has exposed it to one peer.
type exposure struct {
	endpoint  *Endpoint
	region    *Region
	key       Key
	rights    Rights
	pinned    *rc.Keys // if the peer's card can reach it
	shared    bool     // the peer has been passed its memory
	offloaded bool     // under the region's lock

	// Each is closed by an acknowledgement of the peer.
	// Under the endpoint's lock.
	known, dropped chan struct{}

	ending sync.Once
	ended  chan struct{}
}

// Expose lets the peer use a region with the given rights, and returns the key
// for it. The key works once Expose has returned, however it reaches the peer. A
// region can be exposed any number of times, to any number of peers.
//
// Where the region cannot be pinned or shared, the peer's operations still work,
// through this process. [Endpoint.Direct] tells the peer which it is.
func (e *Endpoint) Expose(ctx context.Context, region *Region, rights Rights) (Key, error) {
	if rights&accessRights == 0 || rights&^knownRights != 0 {
		return Key{}, fmt.Errorf("%w to use the region: expose it with Read, Write or Modify, not with %v", ErrNoRight, rights)
	}
	if err := e.beginAnnouncing(ctx); err != nil {
		return Key{}, err
	}
	known := make(chan struct{})
	x := &exposure{endpoint: e, region: region, rights: rights, known: known, ended: make(chan struct{})}
	if err := x.publish(); err != nil {
		e.endAnnouncing()
		return Key{}, err
	}
	select {
	case <-known:
		return x.key, nil
	case <-x.ended:
		return Key{}, e.errOr(ErrClosed)
	case <-ctx.Done():
		_ = e.Revoke(ctx, x.key)
		return Key{}, ctx.Err()
	}
}

// beginAnnouncing waits until a peer on shared memory can hold one more descriptor.
// Its acknowledgement ends the announcement, even if Expose has given up by then.
func (e *Endpoint) beginAnnouncing(ctx context.Context) error {
	if e.files == nil {
		return nil
	}
	select {
	case e.announcing <- struct{}{}:
		return nil
	case <-e.ended:
		return e.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (e *Endpoint) endAnnouncing() {
	select {
	case <-e.announcing:
	default:
	}
}

func (e *Endpoint) errOr(otherwise error) error {
	if err := e.Err(); err != nil {
		return err
	}
	return otherwise
}

// publish enters the exposure with its region and its endpoint, and tells the peer.
func (x *exposure) publish() error {
	e, r := x.endpoint, x.region
	r.mu.Lock()
	closed := r.closed
	if !closed {
		r.hold()
	}
	r.mu.Unlock()
	if closed {
		return ErrClosed
	}
	if e.device != nil && x.rights&Guarded == 0 {
		x.pinned = e.device.expose(r, x.rights)
	}
	e.mu.Lock()
	err := x.enter()
	e.mu.Unlock()
	if err != nil {
		x.end()
	}
	return err
}

func (x *exposure) enter() error {
	e, r := x.endpoint, x.region
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case e.err != nil:
		return e.err
	case r.closed:
		return ErrClosed
	case len(e.exposures) == maxExposures:
		return fmt.Errorf("%w: an endpoint exposes at most %d regions; revoke some", ErrOutOfRange, maxExposures)
	}
	if err := x.chooseAtomics(); err != nil {
		return err
	}
	e.lastExposure++
	x.key = Key{owner: e.self, id: e.lastExposure, size: int64(r.size)}
	r.exposures[x], e.exposures[x.key.id] = struct{}{}, x

	h := header{kind: frameExpose, detail: uint8(x.rights), id: uint64(x.key.id), a: uint64(r.size)}
	if !x.offloaded {
		h.detail &^= uint8(OffloadAtomics)
	}
	if x.pinned != nil {
		h.b, h.c = uint64(x.pinned.Addr), byCard|uint64(x.pinned.Remote)
	} else if e.files != nil && x.rights&Guarded == 0 {
		if file, err := e.files.Send(r.memory, x.rights.writes()); err == nil {
			h.b, h.c, x.shared = uint64(file), byMemory, true
			e.shared++
		}
	}
	e.output.send(frame{header: h})
	return nil
}

func (r Rights) writes() bool { return r&(Write|Modify) != 0 }

// chooseAtomics keeps a card's atomics and processors' off one region. The caller
// holds the region's lock.
func (x *exposure) chooseAtomics() error {
	r, d := x.region, x.endpoint.device
	switch {
	case x.rights&Modify == 0:
	case x.pinned != nil && !d.stopped && d.offloads(x.rights) && !r.byProcessor && (r.offloaded == 0 || r.card == d.name):
		x.offloaded, r.card = true, d.name
		r.offloaded++
	default:
		return x.claimProcessor()
	}
	return nil
}

// claimProcessor lets processors do the region's atomics from now on, unless
// another peer's card may be at it. The caller holds the region's lock.
func (x *exposure) claimProcessor() error {
	r := x.region
	x.endOffload()
	if r.offloaded > 0 {
		return ErrOffloaded
	}
	r.byProcessor = true
	return nil
}

func (x *exposure) endOffload() {
	if x.offloaded {
		x.offloaded = false
		x.region.offloaded--
	}
}

// endOffloads records that the peer's card can no longer reach any region.
func (e *Endpoint) endOffloads() {
	for _, x := range e.exposures {
		x.region.mu.Lock()
		x.endOffload()
		x.region.mu.Unlock()
	}
}

// Revoke ends a key that Expose returned. The peer's operations that are in flight
// finish first, and later ones fail with [ErrRevoked].
//
// If ctx ends before the peer has answered, the key is ended all the same, and
// Revoke returns ctx's error. A peer on shared memory can then still reach the
// region, until it runs again or its endpoint ends. On RDMA, an access that is
// still in flight fails the RDMA path, and the endpoint goes on over TCP.
func (e *Endpoint) Revoke(ctx context.Context, key Key) error {
	if key.owner != e.self {
		return fmt.Errorf("%w: only the endpoint that made a key revokes it", ErrForeignKey)
	}
	e.mu.Lock()
	x := e.exposures[key.id]
	if x == nil {
		e.mu.Unlock()
		return nil
	}
	if x.dropped == nil {
		x.dropped = make(chan struct{})
		e.output.send(frame{header: header{kind: frameRevoke, id: uint64(key.id)}})
	}
	dropped := x.dropped
	e.mu.Unlock()

	var err error
	select {
	case <-dropped:
	case <-x.ended:
	case <-ctx.Done():
		err = ctx.Err()
	}
	e.mu.Lock()
	delete(e.exposures, key.id)
	e.mu.Unlock()
	x.end()
	return err
}

func (e *Endpoint) onAcknowledge(h *header) {
	if frameKind(h.detail) == frameExpose {
		e.endAnnouncing()
	}
	x := e.exposures[exposureID(h.id)]
	switch {
	case x == nil: // its revocation did not wait
	case frameKind(h.detail) == frameExpose && x.known != nil:
		close(x.known)
		x.known = nil
	case frameKind(h.detail) == frameRevoke && x.dropped != nil:
		delete(e.exposures, x.key.id)
		close(x.dropped)
		if x.shared {
			e.shared--
		}
	}
}

// end frees what the exposure holds, once its endpoint has forgotten it.
func (x *exposure) end() {
	x.ending.Do(func() {
		if x.pinned != nil {
			x.endpoint.device.link.Deregister(*x.pinned)
		}
		r := x.region
		r.mu.Lock()
		x.endOffload()
		delete(r.exposures, x)
		r.mu.Unlock()
		r.release()
		close(x.ended)
	})
}
