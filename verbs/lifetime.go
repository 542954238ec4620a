package verbs

import (
	"errors"
	"sync/atomic"
)

// lifetime decides when a native object is destroyed. Calls in flight and
// dependent objects each hold a reference. After close no new reference is
// given out, and whoever drops the last one destroys the object.
type lifetime struct {
	state   atomic.Int64 // closedBit, plus oneReference for each reference
	destroy func() error
}

const (
	closedBit    = 1
	oneReference = 2
)

// acquire takes a reference, unless the object is closed.
func (l *lifetime) acquire() bool {
	for {
		state := l.state.Load()
		if state&closedBit != 0 {
			return false
		}
		if l.state.CompareAndSwap(state, state+oneReference) {
			return true
		}
	}
}

// release drops a reference. The error is that of destroying the object.
func (l *lifetime) release() error {
	if l.state.Add(-oneReference) == closedBit {
		return l.destroy()
	}
	return nil
}

// done drops the reference of a call, which has its own result to report.
func (l *lifetime) done() { _ = l.release() }

func (l *lifetime) close() error {
	state := l.state.Load() // Go 1.24.0 miscompiles an Or whose result is used
	for !l.state.CompareAndSwap(state, state|closedBit) {
		state = l.state.Load()
	}
	if state == 0 {
		return l.destroy()
	}
	return nil
}

func (l *lifetime) closed() bool { return l.state.Load()&closedBit != 0 }

// parents are the objects that another one depends on.
type parents []*lifetime

// acquire takes a reference to all of them, or to none.
func (p parents) acquire() bool {
	for i, l := range p {
		if !l.acquire() {
			p[:i].done()
			return false
		}
	}
	return true
}

func (p parents) release() error {
	var err error
	for _, l := range p {
		err = errors.Join(err, l.release())
	}
	return err
}

func (p parents) done() { _ = p.release() }
