package rma

import (
	"cmp"
	"encoding/binary"
)

// Tag says what a message is, for receives to choose by.
type Tag uint64

type messageID uint64

// offers are the large messages that wait here for a receive at the peer.
type offers struct {
	last    messageID
	waiting map[messageID]*Request
}

// Send starts to send a tagged message of any length. It is done when the message
// has left, and the buffer can be used again.
//
// The peer keeps up to 1 MiB of small messages that no receive has matched. Beyond
// that, and if it is longer than [MaxActiveMessage], a message waits here for its
// receive. A long one then goes from this buffer to that one with no copy kept in
// between, and if it lies in a region that the peer may read, the peer gets it
// from there.
func (e *Endpoint) Send(tag Tag, message []byte, r *Request) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	r, err := e.beginSend(r, message)
	if err != nil {
		return err
	}
	if len(message) <= MaxActiveMessage {
		e.sendIn(taggedLane, frame{header: header{kind: frameMessage, a: uint64(tag)}, payload: message, request: r})
		return nil
	}
	if e.offers.last++; e.offers.waiting == nil {
		e.offers.waiting = map[messageID]*Request{}
	}
	e.offers.waiting[e.offers.last] = r
	e.sendIn(taggedLane, frame{
		header:  header{kind: frameOffer, id: uint64(e.offers.last), a: uint64(tag), b: uint64(len(message))},
		payload: e.placeOf(message, r.place[:0]),
	})
	return nil
}

func (e *Endpoint) beginSend(r *Request, message []byte) (*Request, error) {
	if err := cmp.Or(e.err, r.usable()); err != nil {
		return nil, err
	}
	if r = e.begin(r, message); r.detached {
		e.track(r)
	}
	return r, nil
}

// placeSize is the length of an exposure and an offset in an offer.
const placeSize = 16

// placeOf appends where the peer can read a message, if it can.
func (e *Endpoint) placeOf(message, b []byte) []byte {
	region, offset := regions.find(message)
	if region == nil {
		return b
	}
	region.mu.Lock()
	defer region.mu.Unlock()
	for x := range region.exposures {
		if x.endpoint == e && x.rights&Read != 0 {
			return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, uint64(x.key.id)), uint64(offset))
		}
	}
	return b
}

func (e *Endpoint) onAccept(h *header) error {
	r := e.offers.waiting[messageID(h.id)]
	if r == nil || h.a > uint64(len(r.data)) {
		return violation("it accepted a message that was not offered")
	}
	delete(e.offers.waiting, messageID(h.id))
	if h.a == 0 {
		e.output.send(frame{header: header{kind: frameData, id: h.id}, request: r})
		return nil
	}
	for rest := r.data[:h.a]; len(rest) > 0; {
		f := frame{header: header{kind: frameData, id: h.id}, payload: rest[:min(len(rest), maxPiece)]}
		if rest = rest[len(f.payload):]; len(rest) == 0 {
			f.request = r
		}
		e.output.send(f)
	}
	return nil
}

func (e *Endpoint) abandonMessages() {
	for i := range e.lanes {
		for q := &e.lanes[i].waiting; q.len() > 0; {
			f := q.pop()
			e.output.retire(&f, e.err)
		}
	}
	for _, waiting := range [...]map[messageID]*Request{e.offers.waiting, e.inbox.filling} {
		for id, r := range waiting {
			delete(waiting, id)
			e.complete(r, e.err)
		}
	}
	for e.inbox.posted.len() > 0 {
		e.complete(e.inbox.posted.pop(), e.err)
	}
}
