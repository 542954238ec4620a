// Package payload makes numbered messages of random bytes, and checks them at a
// cost too small to show in a figure.
//
// Every message has its number in its first and last byte, and those are always
// checked. One message in each cycle, starting with the first, has other
// contents than the rest and is compared in full.
package payload

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/go-rdma/rdma/internal/settings"
)

const (
	// cycle is prime, so that what a ring held one lap ago has another number.
	cycle = 251
	// lastMark replaces the number in the first byte of a batch's last message.
	lastMark = 255
)

// ErrCorrupt is in the chain of every error about wrong contents.
var ErrCorrupt = errors.New("the payload did not arrive as it was sent")

// Sequence is a position in the series of messages of one size, which is the
// same in every process. A sender and a receiver have one each.
type Sequence struct {
	usual  []byte // the contents of most messages
	rare   []byte // those of the messages that are compared in full
	number uint64 // of the current message
	stamp  byte   // number % cycle
	offset int    // of the next byte that Consume expects
	last   bool   // the current message ends a batch
}

// New returns the start of the series. The size is at least two bytes.
func New(size settings.Size) *Sequence {
	s := &Sequence{usual: make([]byte, size), rare: make([]byte, size)}
	random := rand.NewChaCha8([32]byte{})
	_, _ = random.Read(s.usual)
	_, _ = random.Read(s.rare)
	return s
}

// Next returns the next message, which is valid until the following call.
func (s *Sequence) Next() []byte {
	m := s.usual
	if s.stamp == 0 {
		m = s.rare
	}
	m[0], m[len(m)-1] = s.stamp, s.stamp
	s.advance()
	return m
}

// Last is Next for the message that ends a batch.
func (s *Sequence) Last() []byte {
	m := s.Next()
	m[0] = lastMark
	return m
}

// Count returns the number of whole messages so far.
func (s *Sequence) Count() uint64 { return s.number }

// CheckEcho checks an answer that should equal the message that Next gave last.
func (s *Sequence) CheckEcho(sent, got []byte) error {
	end := len(sent) - 1
	if len(got) != len(sent) || got[0] != sent[0] || got[end] != sent[end] || sent[end] == 0 && !bytes.Equal(got, sent) {
		return fmt.Errorf("%w: the answer to message %d differs", ErrCorrupt, s.number-1)
	}
	return nil
}

// Consume checks the next bytes of the series, which may be cut anywhere, and
// reports whether they end a batch.
func (s *Sequence) Consume(b []byte) (ended bool, err error) {
	size := len(s.usual)
	for len(b) > 0 {
		piece := b[:min(len(b), size-s.offset)]
		b = b[len(piece):]
		from, to := s.offset, s.offset+len(piece)
		ok := true
		if from == 0 {
			s.last = piece[0] == lastMark
			ok = s.last || piece[0] == s.stamp
		}
		if lo, hi := max(from, 1), min(to, size-1); s.stamp == 0 && lo < hi {
			ok = ok && bytes.Equal(piece[lo-from:hi-from], s.rare[lo:hi])
		}
		if !ok || to == size && piece[len(piece)-1] != s.stamp {
			return false, fmt.Errorf("%w: message %d differs", ErrCorrupt, s.number)
		}
		s.offset, ended = to, false
		if to == size {
			s.offset, ended = 0, s.last
			s.advance()
		}
	}
	return ended, nil
}

func (s *Sequence) advance() {
	s.number++
	if s.stamp++; s.stamp == cycle {
		s.stamp = 0
	}
}
