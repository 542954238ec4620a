package rma

import (
	"math"

	"github.com/go-rdma/rdma/internal/fabric/rc"
	"github.com/go-rdma/rdma/internal/fabric/shm"
)

// window is a region of the peer's, as this side can reach it.
type window struct {
	id     exposureID
	size   int64
	rights Rights
	memory []byte   // if it is mapped here
	remote *rc.Keys // if the card can reach it

	// Under the endpoint's lock.
	inUse   int // operations
	revoked bool
}

// recentWindows is how many are found without hashing.
const recentWindows = 16

func (e *Endpoint) onExpose(h *header) error {
	w := &window{id: exposureID(h.id), size: int64(h.a), rights: Rights(h.detail)}
	// Revocations that did not wait may still be on their way.
	if w.size <= 0 || e.windows[w.id] != nil || len(e.windows) >= 2*maxExposures {
		return violation("it exposed a region twice, too many, or one without a size")
	}
	switch way := h.c &^ math.MaxUint32; {
	case way == byCard && e.device != nil:
		w.remote = &rc.Keys{Addr: rc.RemoteAddr(h.b), Remote: rc.RemoteKey(h.c)}
	case way == byMemory && e.files != nil:
		w.mapFile(e.files, shm.FileID(h.b))
	}
	e.mapping.Lock()
	e.windows[w.id], e.recent[w.id%recentWindows] = w, w
	e.mapping.Unlock()
	e.acknowledge(frameExpose, w)
	return nil
}

func (e *Endpoint) acknowledge(kind frameKind, w *window) {
	e.output.send(frame{header: header{kind: frameAcknowledge, detail: uint8(kind), id: uint64(w.id)}})
}

func (e *Endpoint) onRevoke(h *header) error {
	w := e.windows[exposureID(h.id)]
	if w == nil {
		return violation("it revoked a key that it has not made")
	}
	e.mapping.Lock()
	delete(e.windows, w.id)
	e.recent[w.id%recentWindows] = nil
	w.unmap()
	e.mapping.Unlock()
	w.revoked = true
	w.inUse++
	e.leave(w)
	return nil
}

// leave ends one operation's use of a window.
func (e *Endpoint) leave(w *window) {
	if w.inUse--; w.inUse == 0 && w.revoked && e.err == nil {
		e.acknowledge(frameRevoke, w)
	}
}

func (e *Endpoint) closeWindows() {
	e.mapping.Lock()
	defer e.mapping.Unlock()
	for _, w := range e.windows {
		w.unmap()
	}
	e.windows, e.recent = nil, [recentWindows]*window{}
}

// find returns the window for an access. The caller holds either lock.
func (e *Endpoint) find(at *Addr, needs Rights, n int) (*window, error) {
	if at.Key.owner != e.peer.id {
		return nil, ErrForeignKey
	}
	w := e.recent[at.Key.id%recentWindows]
	if w == nil || w.id != at.Key.id {
		w = e.windows[at.Key.id]
	}
	switch {
	case e.windows == nil:
		return nil, e.err // which was set for good before
	case w == nil:
		return nil, ErrRevoked
	}
	return w, check(w.size, w.rights, needs, at.Offset, n)
}

// Direct reports whether a Put or a Get with the key goes without the peer's
// processor now. It does not on TCP, with [Guarded], or if the region could not be
// pinned or shared, as when this process has mapped all that it may.
func (e *Endpoint) Direct(key Key) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	w, err := e.find(&Addr{Key: key}, accessRights, 0)
	return err == nil && (w.memory != nil || w.remote != nil && !e.device.stopped)
}
