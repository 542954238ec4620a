package rma

import (
	"cmp"
	"io"
	"sync"
)

// input parses what the peer sends. Whoever holds progress.reading owns it, and
// may leave it in the middle of a frame.
type input struct {
	endpoint   *Endpoint
	buf        [2 * MaxActiveMessage]byte
	start, end int
	err        error

	// A bulk frame's payload goes straight to where it belongs.
	bulk     header
	missing  int
	target   []byte    // nil drops it
	exposure *exposure // in which the target of a put lies
	refusal  error     // of a put

	// placing is held while the connection is read into an exposure.
	placing sync.Mutex
}

// readOnce calls read once, and handles all that is complete then.
func (in *input) readOnce(read func([]byte) (int, error)) (n int, err error) {
	if in.err != nil {
		return 0, in.err
	}
	if in.start == in.end && len(in.target) >= MaxActiveMessage/4 {
		if in.exposure == nil {
			n, in.err = read(in.target)
			in.advance(n)
			return n, in.handle(n)
		}
		if n = in.place(); n > 0 {
			in.advance(n)
			return n, in.handle(n)
		}
	}
	if in.start > 0 {
		in.start, in.end = 0, copy(in.buf[:], in.buf[in.start:in.end])
	}
	n, in.err = read(in.buf[in.end:])
	in.end += n
	return n, in.handle(n)
}

// place reads what has arrived of a put straight into its region, without waiting.
func (in *input) place() int {
	in.placing.Lock()
	defer in.placing.Unlock()
	if in.endpoint.rings == nil || in.exposure.revoked.Load() {
		return 0
	}
	return in.endpoint.rings.TryRead(in.target, 1)
}

// awaitPlacing returns when no exposure that has been revoked is being read into.
func (in *input) awaitPlacing() {
	in.placing.Lock()
	defer in.placing.Unlock()
}

func (in *input) advance(n int) { in.target, in.missing = in.target[n:], in.missing-n }

// handle acts on the n bytes that have been read.
func (in *input) handle(n int) error {
	if e := in.endpoint; n > 0 {
		e.mu.Lock()
		e.peerIsActive()
		in.err = cmp.Or(in.parse(), in.err)
		e.mu.Unlock()
	}
	return in.err
}

func (in *input) parse() error {
	e := in.endpoint
	for {
		if in.bulk.kind != 0 {
			n := min(in.missing, in.end-in.start)
			if n > 0 && in.exposure != nil && in.exposure.revoked.Load() {
				in.exposure, in.target, in.refusal = nil, nil, ErrRevoked
			}
			in.target = in.target[copy(in.target, in.buf[in.start:][:n]):]
			in.start, in.missing = in.start+n, in.missing-n
			if in.missing > 0 {
				return nil
			}
			in.endBulk()
		}
		if e.output.owed > maxOwed {
			return violation("it asks and does not read the answers")
		}
		if in.end-in.start < headerSize {
			return nil
		}
		h := decodeHeader((*[headerSize]byte)(in.buf[in.start:]))
		var err error
		switch {
		case h.kind == frameGoodbye:
			err = io.EOF
		case e.err != nil: // an endpoint that is closing skips all else
			in.start += headerSize
			in.bulk, in.missing = h, int(min(h.length, maxPiece))
		case (h.kind == framePut || h.kind == frameReply || h.kind == frameData) && h.length <= maxPiece:
			in.start += headerSize
			err = in.beginBulk(h)
		case h.length > MaxActiveMessage:
			err = violation("a frame is too long")
		case in.end-in.start < headerSize+int(h.length):
			return nil
		default:
			payload := in.buf[in.start+headerSize:][:h.length]
			in.start += headerSize + len(payload)
			err = e.handle(&h, payload)
		}
		if err != nil {
			return err
		}
	}
}

func (in *input) beginBulk(h header) (err error) {
	e := in.endpoint
	switch h.kind {
	case framePut:
		in.exposure, in.target, in.refusal = e.reach(&h, Write, int(h.length))
	case frameReply:
		in.target, err = e.replyTarget(&h)
	default:
		in.target, err = e.dataTarget(&h)
	}
	in.bulk, in.missing = h, int(h.length)
	return err
}

func (in *input) endBulk() {
	switch e, h := in.endpoint, &in.bulk; {
	case e.err != nil:
	case h.kind == framePut:
		e.output.send(frame{header: header{kind: frameReply, detail: statusOf(in.refusal)}})
	case h.kind == frameReply:
		e.onReply(h)
	default:
		e.onData(h)
	}
	in.bulk.kind, in.target, in.exposure = 0, nil, nil
}

// handle acts on a frame whose payload is valid during the call only.
func (e *Endpoint) handle(h *header, payload []byte) error {
	switch h.kind {
	case frameExpose:
		return e.onExpose(h)
	case frameRevoke:
		return e.onRevoke(h)
	case frameOffCard:
		return e.onOffCard(h)
	case frameTable:
		return e.onTable(h)
	case frameWorking: // its arrival is all that it says
		return nil
	case frameAcknowledge:
		e.onAcknowledge(h)
		return nil
	case frameGet:
		return e.onGet(h)
	case frameAtomic:
		return e.onAtomic(h)
	case frameMessage, frameOffer:
		return e.onMessage(h, payload)
	case frameAccept:
		return e.onAccept(h)
	case frameActive:
		return e.onActive(h, payload)
	case frameCredit:
		return e.onCredit(h)
	default:
		return violation("a frame is of an unknown kind")
	}
}
