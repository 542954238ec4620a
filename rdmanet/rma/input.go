package rma

import (
	"cmp"
	"io"
)

// input parses what the peer sends. Whoever holds progress.reading owns it, and
// may leave it in the middle of a frame.
type input struct {
	endpoint   *Endpoint
	buf        [2 * MaxActiveMessage]byte
	start, end int
	err        error

	// A bulk frame's payload goes straight to where it belongs.
	bulk    header
	missing int
	target  []byte  // nil drops it
	region  *Region // held while it is the target
	refusal error   // of a put
}

// readOnce calls read once, and handles all that is complete then.
func (in *input) readOnce(read func([]byte) (int, error)) (n int, err error) {
	if in.err != nil {
		return 0, in.err
	}
	if in.start == in.end && len(in.target) >= MaxActiveMessage/4 {
		n, in.err = read(in.target)
		in.target, in.missing = in.target[n:], in.missing-n
	} else {
		if in.start > 0 {
			in.start, in.end = 0, copy(in.buf[:], in.buf[in.start:in.end])
		}
		n, in.err = read(in.buf[in.end:])
		in.end += n
	}
	if n > 0 {
		e := in.endpoint
		e.mu.Lock()
		in.err = cmp.Or(in.parse(), in.err)
		e.mu.Unlock()
	}
	return n, in.err
}

func (in *input) parse() error {
	e := in.endpoint
	for {
		if in.bulk.kind != 0 {
			n := min(in.missing, in.end-in.start)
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
		in.region, in.target, in.refusal = e.reach(&h, Write, int(h.length))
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
	in.dropBulk()
}

func (in *input) dropBulk() {
	if in.region != nil {
		in.region.release()
	}
	in.bulk.kind, in.target, in.region = 0, nil, nil
}

// handle acts on a frame whose payload is valid during the call only.
func (e *Endpoint) handle(h *header, payload []byte) error {
	switch h.kind {
	case frameExpose:
		return e.onExpose(h)
	case frameRevoke:
		return e.onRevoke(h)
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
