package rma

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
)

// Mask has the bits of a tag that a receive looks at.
type Mask uint64

// The masks that receives use most.
const (
	ExactTag Mask = math.MaxUint64
	AnyTag   Mask = 0
)

// inbox matches messages with receives.
type inbox struct {
	posted    queue[*Request]
	unmatched queue[arrival]
	filling   map[messageID]*Request // receives of large messages
}

// arrival is a small message, or the offer of a large one.
type arrival struct {
	tag    Tag
	length int
	cost   int
	copy   *kept // of a small one that has to wait

	offer messageID // zero for a small one
	place Addr      // where it can be read, if the key is not zero
}

var errNoRequest = errors.New("rma: Receive needs a request, which tells of the message")

// Receive starts to receive the oldest message whose tag equals tag in the bits
// that mask has. Of several receives that match a message, the oldest gets it.
// [Request.Message] then has its tag and length. A message that is longer than
// buf fills it, and the receive fails with [ErrTruncated].
//
// Small messages that came before the peer was lost can still be received. A large
// one is lost with its sender: it fails the request that matches it, and the next
// receive gets the message behind it. When none is left, Receive itself fails.
func (e *Endpoint) Receive(tag Tag, mask Mask, buf []byte, r *Request) error {
	if r == nil {
		return errNoRequest
	}
	if err := r.usable(); err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	for i, a := range e.inbox.unmatched.all() {
		if Mask(a.tag^tag)&mask != 0 {
			continue
		}
		e.inbox.unmatched.take(i)
		if r = e.begin(r, buf); a.copy == nil {
			e.match(r, a, nil)
		} else {
			e.match(r, a, a.copy.data)
			a.copy.drop()
		}
		return nil
	}
	if e.err != nil {
		return e.err
	}
	r = e.begin(r, buf)
	r.tag, r.mask = tag, mask
	e.inbox.posted.push(r)
	return nil
}

func (e *Endpoint) onMessage(h *header, payload []byte) error {
	a := arrival{tag: Tag(h.a), length: len(payload), cost: costOf(len(payload))}
	if h.kind == frameOffer {
		if h.id == 0 || h.b > math.MaxInt {
			return violation("an offer has no number, or is too long")
		}
		a.offer, a.length = messageID(h.id), int(h.b)
		if len(payload) == placeSize {
			key := Key{owner: e.peer.id, id: exposureID(binary.BigEndian.Uint64(payload))}
			a.place = key.At(int64(binary.BigEndian.Uint64(payload[8:])))
		}
	}
	if err := e.take(taggedLane, a.cost); err != nil {
		return err
	}
	for i, r := range e.inbox.posted.all() {
		if Mask(a.tag^r.tag)&r.mask == 0 {
			e.match(e.inbox.posted.take(i), a, payload)
			return nil
		}
	}
	if a.offer == 0 {
		a.copy = keep(payload)
	}
	e.inbox.unmatched.push(a)
	return nil
}

// match gives a receive its message.
func (e *Endpoint) match(r *Request, a arrival, small []byte) {
	e.free(taggedLane, a.cost)
	r.tag, r.length, r.message = a.tag, a.length, a.offer
	r.data = r.data[:min(len(r.data), a.length)]
	if a.offer == 0 {
		copy(r.data, small)
		e.received(r)
		return
	}
	if e.err != nil {
		e.complete(r, e.err)
		return
	}
	w, err := e.find(&a.place, Read, len(r.data))
	switch {
	case len(r.data) == 0:
		e.fetched(r, nil)
	case err == nil && w.memory != nil:
		if _, result := w.copyMapped(frameGet, a.place.Offset, r.data); result == finished {
			r.started = len(r.data)
		}
		e.askFor(r)
	case err == nil && e.byCard(w):
		get := e.begin(nil, r.data)
		get.access, get.offset, get.receive, get.local = frameGet, a.place.Offset, r, e.device.pin(w, r.data)
		e.start(get, w)
	default:
		e.askFor(r)
	}
}

// fetched ends an attempt to read a large message from the peer's memory. Only the
// peer's answer shows that the bytes were the message: its send might have failed
// before they were read, and the buffer been used again.
func (e *Endpoint) fetched(r *Request, err error) {
	if err == nil {
		r.started = len(r.data)
	}
	e.askFor(r)
}

// askFor has the peer send what is missing of a large message: all, or nothing.
func (e *Endpoint) askFor(r *Request) {
	if e.inbox.filling[r.message] != nil {
		e.complete(r, lost(violation("it offered two messages under one number")))
		return
	}
	if e.inbox.filling == nil {
		e.inbox.filling = map[messageID]*Request{}
	}
	e.inbox.filling[r.message] = r
	e.output.send(frame{header: header{kind: frameAccept, id: uint64(r.message), a: uint64(len(r.data) - r.started)}})
}

// dataTarget returns where the next bytes of a large message go.
func (e *Endpoint) dataTarget(h *header) ([]byte, error) {
	r := e.inbox.filling[messageID(h.id)]
	if r == nil || int(h.length) > len(r.data)-r.started {
		return nil, violation("it sent data that was not asked for")
	}
	return r.data[r.started:][:h.length], nil
}

func (e *Endpoint) onData(h *header) {
	r := e.inbox.filling[messageID(h.id)]
	if r.started += int(h.length); r.started == len(r.data) {
		delete(e.inbox.filling, r.message)
		e.received(r)
	}
}

func (e *Endpoint) received(r *Request) {
	var err error
	if r.length > len(r.data) {
		err = fmt.Errorf("%w: %d bytes for a buffer of %d", ErrTruncated, r.length, len(r.data))
	}
	e.complete(r, err)
}
