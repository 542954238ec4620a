package pgas

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"github.com/go-rdma/rdma/rdmanet/rma"
)

// A request and its reply have the same tag, which counts up. Each is a tagged
// message with the length (4 bytes) and as much as fits in firstPart, and if there
// is more, a second one whose tag has restBit.
const (
	firstPart         = 4 << 10
	restBit   rma.Tag = 1 << 63
	maxLetter         = 1 << 30
)

// letter sends one message and receives one, each of any length.
type letter struct {
	out                 []byte
	sent, sentRest      rma.Request
	in                  []byte
	received, restTaken rma.Request
	tag                 rma.Tag
	restAsked           bool
}

var letters = sync.Pool{New: func() any { return &letter{in: make([]byte, firstPart)} }}

func newLetter() *letter {
	l, _ := letters.Get().(*letter)
	return l
}

// trim lets go of the memory of long messages.
func (l *letter) trim() {
	const large = 64 << 10
	if cap(l.out) > large {
		l.out = nil
	}
	if cap(l.in) > large {
		l.in = make([]byte, firstPart)
	}
}

// recycle is for a letter whose requests have all succeeded.
func (l *letter) recycle() {
	l.trim()
	letters.Put(l)
}

// blank returns the buffer to which a message for send is appended.
func (l *letter) blank() []byte { return append(l.out[:0], 0, 0, 0, 0) }

func (l *letter) send(e *rma.Endpoint, tag rma.Tag, b []byte) error {
	l.out = b
	binary.LittleEndian.PutUint32(b, uint32(len(b)))
	err := e.Send(tag, b[:min(len(b), firstPart)], &l.sent)
	if err == nil && len(b) > firstPart {
		err = e.Send(tag|restBit, b[firstPart:], &l.sentRest)
	}
	return err
}

func (l *letter) awaitSent(ctx context.Context) error {
	return cmp.Or(l.sent.Wait(ctx), l.sentRest.Wait(ctx))
}

func (l *letter) expect(e *rma.Endpoint, tag rma.Tag, mask rma.Mask) error {
	l.in, l.restAsked = l.in[:firstPart], false
	return e.Receive(tag, mask, l.in, &l.received)
}

var errMalformed = errors.New("it sent a malformed message")

// await returns the expected message. If ctx ends, it can be called again.
func (l *letter) await(ctx context.Context, e *rma.Endpoint) ([]byte, error) {
	if err := l.received.Wait(ctx); err != nil {
		return nil, err
	}
	tag, n := l.received.Message()
	length := binary.LittleEndian.Uint32(l.in)
	if l.tag = tag; n < 4 || length > maxLetter || n != min(int(length), firstPart) {
		return nil, errMalformed
	}
	if length <= firstPart {
		return l.in[4:n], nil
	}
	if !l.restAsked {
		l.in, l.restAsked = slices.Grow(l.in, int(length)-firstPart)[:length], true
		if err := e.Receive(tag|restBit, rma.ExactTag, l.in[firstPart:], &l.restTaken); err != nil {
			return nil, err
		}
	}
	return l.in[4:], l.restTaken.Wait(ctx)
}
