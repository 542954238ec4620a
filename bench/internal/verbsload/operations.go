package verbsload

import (
	"bytes"
	"encoding/binary"
	"runtime"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/payload"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/verbs"
)

type callerFunc func() error

func (f callerFunc) Call() error { return f() }

// stamp gives out the next number, in its last byte.
func (l *link) stamp() byte {
	l.out[len(l.out)-1]++
	return l.out[len(l.out)-1]
}

// arrived returns the last byte of in. As a call, it is read anew each time.
//
//go:noinline
func (l *link) arrived() byte { return l.in[len(l.in)-1] }

// compare checks that in equals out.
func (l *link) compare() error {
	if !bytes.Equal(l.in, l.out) {
		return payload.ErrCorrupt
	}
	return nil
}

// readBack checks that the peer's in equals out, and prepares a write again.
func (l *link) readBack() error {
	defer l.sends.Set(0, l.request(verbs.OpWrite, l.out))
	l.sends.Set(0, l.request(verbs.OpRead, l.in))
	if err := l.do(); err != nil {
		return err
	}
	return l.compare()
}

// Write writes a message and waits for its completion.
func Write(size settings.Size) Shape {
	return Shape{Size: size, Messages: 1, verify: (*link).readBack, newCaller: func(l *link) load.Caller {
		l.sends.Set(0, l.request(verbs.OpWrite, l.out))
		return callerFunc(func() error {
			l.stamp()
			return l.do()
		})
	}}
}

// WriteStream keeps a window of writes in flight, as ib_write_bw does. The clock
// runs until the last is complete.
func WriteStream(size settings.Size) Shape {
	return Shape{Size: size, Messages: 1, verify: (*link).readBack, newCaller: func(l *link) load.Caller {
		l.sends.Set(0, l.request(verbs.OpWrite, l.out))
		return &streamer{link: l}
	}}
}

type streamer struct {
	*link
	inFlight int
}

func (s *streamer) Call() error {
	if s.inFlight < window {
		s.inFlight++
	} else if err := s.await(1); err != nil {
		return err
	}
	return s.post()
}

func (s *streamer) Confirm() error {
	if err := s.Call(); err != nil {
		return err
	}
	err := s.await(s.inFlight)
	s.inFlight = 0
	return err
}

// WriteEcho writes a message that the server writes back. As in ib_write_lat,
// each side spins on the last byte, so it suits one caller only.
func WriteEcho(size settings.Size) Shape {
	return Shape{
		Size: size, Messages: 2, verify: (*link).compare,
		serve: func(l *link) (err error) {
			l.sends.Set(0, l.request(verbs.OpWrite, l.in))
			for err == nil {
				l.spinUntil(l.stamp())
				err = l.do()
			}
			return err
		},
		newCaller: func(l *link) load.Caller {
			l.sends.Set(0, l.request(verbs.OpWrite, l.out))
			return callerFunc(func() error {
				number := l.stamp()
				err := l.do()
				if err == nil {
					l.spinUntil(number)
				}
				return err
			})
		},
	}
}

// spinUntil yields as verbs.CompletionQueue.Spin does.
func (l *link) spinUntil(number byte) {
	for l.arrived() != number {
		runtime.Gosched()
		yieldThread()
	}
}

// Read reads a message and waits for it.
func Read(size settings.Size) Shape {
	return Shape{Size: size, Messages: 1, verify: (*link).compare, newCaller: func(l *link) load.Caller {
		r := l.request(verbs.OpRead, l.in)
		r.RemoteAddr += verbs.RemoteAddr(size)
		l.sends.Set(0, r)
		probe := 0
		return callerFunc(func() error {
			probe = (probe + 61) % len(l.in)
			l.in[probe] = ^l.out[probe]
			err := l.do()
			if err == nil && l.in[probe] != l.out[probe] {
				return payload.ErrCorrupt
			}
			return err
		})
	}}
}

// SendEcho sends a message that the server sends back, as in ib_send_lat.
func SendEcho(size settings.Size) Shape {
	return Shape{Size: size, Messages: 2, verify: (*link).compare, serve: (*link).echoSends, newCaller: func(l *link) load.Caller {
		l.sends.Set(0, l.request(verbs.OpSend, l.out))
		return callerFunc(func() error {
			number := l.stamp()
			if err := l.post(); err != nil {
				return err
			}
			if err := l.await(2); err != nil {
				return err
			}
			if l.arrived() != number {
				return payload.ErrCorrupt
			}
			return l.repost()
		})
	}}
}

func (l *link) echoSends() error {
	l.sends.Set(0, l.request(verbs.OpSend, l.in))
	for {
		kind, err := l.next()
		if err == nil && kind == verbs.CompletedReceive {
			if err = l.post(); err == nil {
				err = l.repost()
			}
		}
		if err != nil {
			return err
		}
	}
}

// Atomic changes a word of each caller's own, and checks the old value.
func Atomic(op verbs.Op) Shape {
	return Shape{Size: 8, Messages: 1, newCaller: func(l *link) load.Caller {
		r := l.request(op, l.in)
		r.Operand = 1
		var model uint64
		return callerFunc(func() error {
			r.Compare, r.Operand = model, r.Operand*0x9e3779b97f4a7c15
			l.sends.Set(0, r)
			if err := l.do(); err != nil {
				return err
			}
			if binary.NativeEndian.Uint64(l.in) != model {
				return payload.ErrCorrupt
			}
			if op == verbs.OpFetchAdd {
				model += r.Operand
			} else {
				model = r.Operand
			}
			return nil
		})
	}}
}
