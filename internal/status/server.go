package status

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/budget"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/reason"
)

// Prefix begins the name of the abstract Unix socket at which a process answers. Then come its
// PID as it sees that itself, a slash, and a random number. With that number nobody can take the
// name first, and containers that share a network can have the same PID.
const Prefix = "@rdmanet-status/"

const (
	// lag is how long the socket waits to open for connections, and to close. So short
	// connections pay nothing for it, whether they come in a row or far apart. It is over before
	// a leak check gives up.
	lag = 50 * time.Millisecond
	// retry is the pause after a want of descriptors.
	retry = time.Second
	// maxCalls bounds the descriptors and goroutines that tools take. More wait in the kernel.
	maxCalls = 4
)

// Server answers the tool while its ledger is in use. Its exported fields are set before Start.
type Server struct {
	Ledger        *ledger.Ledger
	Pinned, Rings *budget.Budget
	// Unusable is that of the process's settings. It may be set at any time.
	Unusable atomic.Pointer[reason.Error]

	mu    sync.Mutex // comes after the ledger's lock
	use   ledger.Use
	stop  func()      // nil while the socket is closed
	timer *time.Timer // calls settle
	due   bool        // the timer runs
}

// Start opens nothing until the ledger is in use.
func (s *Server) Start() {
	s.Ledger.Follow(func(use ledger.Use) {
		bubble.Avoid(func() {
			// Only a process with nothing open has no way out of a bubble. It catches up at its next change.
			if !bubble.Inside() {
				s.follow(use)
			}
		})
	})
}

func (s *Server) follow(use ledger.Use) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Resume may be called in a bubble.
	if use.Drained && !s.use.Drained {
		bubble.Hold()
	} else if s.use.Drained && !use.Drained {
		bubble.Release()
	}
	s.use = use
	switch inUse, isOpen := use != (ledger.Use{}), s.stop != nil; {
	case inUse == isOpen:
	case isOpen:
		s.settleIn(lag)
	case use.Listeners || use.Drained:
		s.open()
	case !s.due:
		s.settleIn(lag)
	}
}

func (s *Server) settleIn(d time.Duration) {
	if s.due = true; s.timer == nil {
		s.timer = time.AfterFunc(d, s.settle)
	} else {
		s.timer.Reset(d)
	}
}

// settle opens or closes the socket, as the use requires.
func (s *Server) settle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.due = false
	switch inUse, isOpen := s.use != (ledger.Use{}), s.stop != nil; {
	case inUse == isOpen:
	case isOpen:
		s.stop()
		s.stop = nil
	default:
		s.open()
	}
}

// open makes the socket on a new goroutine, since the caller may have locked its thread and
// taken that to another network namespace.
func (s *Server) open() {
	ctx, cancel := context.WithCancel(context.Background())
	opened := make(chan error)
	go func() {
		l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("%s%d/%016x", Prefix, os.Getpid(), rand.Uint64())})
		if opened <- err; err == nil {
			context.AfterFunc(ctx, func() { _ = l.Close() })
			s.serve(ctx, l)
		}
	}()
	err := <-opened
	if err == nil {
		s.stop = cancel
		return
	}
	cancel()
	if reason.Of(err).Code == reason.Busy {
		s.settleIn(retry)
	}
}

func (s *Server) serve(ctx context.Context, l *net.UnixListener) {
	calls := make(chan struct{}, maxCalls)
	for ctx.Err() == nil {
		c, err := l.AcceptUnix()
		switch {
		case err != nil:
			select {
			case <-time.After(retry):
			case <-ctx.Done():
			}
		case !isOperator(c):
			refuse(c)
		default:
			calls <- struct{}{} // the end of ctx ends the calls
			go func() {
				s.answer(ctx, c)
				<-calls
			}()
		}
	}
}
