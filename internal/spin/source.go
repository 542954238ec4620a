package spin

import (
	"slices"
	"sync"
	"time"
)

// Source is a peer whose news for sleepers the poller can find.
type Source interface {
	// Watched says whether the peer may leave out its wake-ups. A Sweep follows each false.
	Watched(bool)
	// Sweep wakes the sleepers that have news, and reports whether there was any news.
	Sweep() bool
}

// Woke has the poller watch a source that has sent a wake-up, which took so long.
func Woke(s Source, took time.Duration) {
	noteWakeUp(took)
	process.sources.add(s)
}

// Forget is for a source that sends no more wake-ups.
func Forget(s Source) { process.sources.remove(s) }

// quietAfter is how long a source without news is watched. One that has news more seldom
// spends under 1% of its time on wake-ups. HTTP with 32 callers was as fast with 0.5 ms and with 50.
const quietAfter = 5 * time.Millisecond

// sourceSet has the sources that have lately had news. Its lock comes before theirs.
type sourceSet struct {
	mu      sync.Mutex
	all     []source
	watched bool
}

type source struct {
	Source
	news time.Duration // when it last had any
}

func (set *sourceSet) add(s Source) {
	at := now()
	set.mu.Lock()
	defer set.mu.Unlock()
	if i := set.index(s); i >= 0 {
		set.all[i].news = at
		return
	}
	if set.watched {
		s.Watched(true)
	} else {
		set.dropQuiet(at)
	}
	set.all = append(set.all, source{s, at})
}

func (set *sourceSet) index(s Source) int {
	return slices.IndexFunc(set.all, func(other source) bool { return other.Source == s })
}

// dropQuiet is called while the sources are not watched.
func (set *sourceSet) dropQuiet(at time.Duration) {
	set.all = slices.DeleteFunc(set.all, func(s source) bool { return at-s.news > quietAfter })
}

func (set *sourceSet) remove(s Source) {
	set.mu.Lock()
	defer set.mu.Unlock()
	if i := set.index(s); i >= 0 {
		set.all[i].leave()
		set.all = slices.Delete(set.all, i, i+1)
	}
}

// leave has the peer send wake-ups again, and finds the news for which it has sent none.
func (s source) leave() {
	s.Watched(false)
	s.Sweep()
}

func (set *sourceSet) watch() {
	set.mu.Lock()
	defer set.mu.Unlock()
	set.watched = true
	for _, s := range set.all {
		s.Watched(true)
	}
}

func (set *sourceSet) sweep(at time.Duration) (woke bool) {
	set.mu.Lock()
	defer set.mu.Unlock()
	for i, s := range set.all {
		if s.Sweep() {
			set.all[i].news, woke = at, true
		}
	}
	return woke
}

func (set *sourceSet) leave(at time.Duration) {
	set.mu.Lock()
	defer set.mu.Unlock()
	set.watched = false
	for _, s := range set.all {
		s.leave()
	}
	set.dropQuiet(at)
}
