// Package bubble lets connections be used inside the bubbles of testing/synctest.
//
// A timer, channel or goroutine that is made in a bubble belongs to it: it follows a false
// clock, and its use from outside ends the process. What a connection makes outlives its
// calls. So a call in a bubble hands its work to a goroutine outside, and waits for that as
// it would for a socket.
package bubble

import (
	"sync"
	"time"
)

// Inside reports whether the caller is in a bubble, whose clock has no monotonic reading.
func Inside() bool {
	now := time.Now()
	return now == now.Round(0) //nolint:staticcheck // Equal would ignore that reading
}

// rest is how long the goroutine outlasts its last user. It spares a series of short
// connections the cost of one each, and is over before a leak check gives up.
const rest = 50 * time.Millisecond

// outside is a goroutine that no bubble owns. None can be started from inside one.
var outside struct {
	sync.Mutex
	users int
	calls chan func() // nil while there is no goroutine
	idle  *time.Timer
}

// Hold makes [Leave] work until Release. Both are called outside of any bubble.
func Hold() {
	outside.Lock()
	defer outside.Unlock()
	if outside.users++; outside.calls == nil {
		outside.calls = make(chan func())
		go serve(outside.calls)
	}
}

// Release ends a Hold.
func Release() {
	outside.Lock()
	defer outside.Unlock()
	switch outside.users--; {
	case outside.users > 0:
	case outside.idle == nil:
		outside.idle = time.AfterFunc(rest, stopIfIdle)
	default:
		outside.idle.Reset(rest)
	}
}

func stopIfIdle() {
	outside.Lock()
	defer outside.Unlock()
	if outside.users == 0 && outside.calls != nil {
		close(outside.calls)
		outside.calls = nil
	}
}

func serve(calls <-chan func()) {
	for call := range calls {
		go call()
	}
}

// start has a goroutine outside call f, unless there is no Hold.
func start(f func()) (started bool) {
	outside.Lock()
	defer outside.Unlock()
	if outside.users == 0 {
		return false
	}
	outside.users++
	outside.calls <- func() {
		defer Release()
		f()
	}
	return true
}

// Leave calls f outside of the caller's bubble. Without a Hold, all that f could touch has
// been closed, and it is called in place.
func Leave(f func()) {
	// A wait for a mutex, like one for a socket, keeps the bubble's clock still.
	var done sync.Mutex
	done.Lock()
	if start(func() { defer done.Unlock(); f() }) {
		done.Lock()
	} else {
		f()
	}
}

// AvoidWith is [Avoid] for work that calls f, a function of the program's, until it is done.
// f runs on the caller's goroutine, since it may use what belongs to the bubble. If it panics
// or ends that goroutine, work is told that it is done.
func AvoidWith[T any](f func(T) (done bool), work func(f func(T) bool)) {
	if Inside() {
		leaveWith(f, work)
	} else {
		work(f)
	}
}

func leaveWith[T any](f func(T) bool, work func(func(T) bool)) {
	// The two goroutines take turns. Each waits for its own mutex, which the other unlocks.
	var callersTurn, workersTurn sync.Mutex
	callersTurn.Lock()
	workersTurn.Lock()
	var argument T
	var done, ended bool
	if !start(func() {
		defer callersTurn.Unlock()
		work(func(v T) bool {
			argument, done = v, true
			callersTurn.Unlock()
			workersTurn.Lock()
			return done
		})
		ended = true
	}) {
		work(f)
		return
	}
	for callersTurn.Lock(); !ended; {
		func() {
			defer callersTurn.Lock()
			defer workersTurn.Unlock()
			done = f(argument)
		}()
	}
}

// Avoid calls f, outside of the caller's bubble if it is in one.
func Avoid(f func()) {
	if Inside() {
		Leave(f)
	} else {
		f()
	}
}
