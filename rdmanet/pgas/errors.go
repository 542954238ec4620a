package pgas

import (
	"errors"
	"fmt"
	"strings"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// The errors that a program can act on wrap one of these. Test for them with [errors.Is].
var (
	ErrConfig       = errors.New("pgas: wrong settings")
	ErrRefused      = errors.New("pgas: not admitted to the group")
	ErrUnknownRank  = errors.New("pgas: no such rank")
	ErrBadAddress   = errors.New("pgas: not within registered memory")
	ErrMisaligned   = errors.New("pgas: misaligned")
	ErrNoMemory     = errors.New("pgas: out of memory")
	ErrNotAllocated = errors.New("pgas: not a block from Malloc, or freed already")
	ErrType         = errors.New("pgas: wrong type")
	ErrOutOfRange   = errors.New("pgas: out of range")
	ErrNoContainer  = errors.New("pgas: no such container; it may have been destroyed")
	ErrNoElement    = errors.New("pgas: the element is not in the list")
	ErrRankLost     = errors.New("pgas: a rank is lost")
	ErrClosed       = errors.New("pgas: use of a closed group")
)

// LostError says that a rank has died, closed its group or stopped answering. It
// wraps [ErrRankLost]. The operation that got it may or may not have taken effect.
type LostError struct {
	Rank  Rank
	cause error
}

func (e *LostError) Error() string { return fmt.Sprintf("pgas: rank %d is lost: %v", e.Rank, e.cause) }

// Unwrap returns [ErrRankLost].
func (e *LostError) Unwrap() error { return ErrRankLost }

func lostAsToldBy(rank uint64, teller Rank) *LostError {
	return &LostError{Rank: Rank(rank), cause: fmt.Errorf("rank %d says so", teller)}
}

func garbled(rank Rank) error {
	return fmt.Errorf("pgas: rank %d gave a malformed reply; run the same version on all ranks", rank)
}

// errorOf returns nil for the statuses that are answers.
func errorOf(rank Rank, q *message.Request, r *message.Reply) error {
	switch r.Status {
	case message.OK, message.Absent, message.Present, message.Busy:
		return nil
	case message.BadAddress:
		return fmt.Errorf("%w: %s", ErrBadAddress, r.Data)
	case message.NoMemory:
		return fmt.Errorf("%w: the heap of rank %d has no free block that is large enough; free some, or raise its Config.HeapSize", ErrNoMemory, rank)
	case message.NotAllocated:
		return fmt.Errorf("%w: %v", ErrNotAllocated, addrOf(rank, heapBase+offset(q.A)))
	case message.NoContainer:
		return fmt.Errorf("%w: %#x", ErrNoContainer, q.ID)
	case message.BadIndex:
		return fmt.Errorf("%w: index %d with length %d", ErrOutOfRange, int64(q.A), r.A)
	case message.NoElement:
		return ErrNoElement
	case message.Lost:
		return lostAsToldBy(r.A, rank)
	case message.Closed:
		return &LostError{Rank: rank, cause: errors.New("it has closed its group")}
	case message.Failed:
		return fmt.Errorf("pgas: on rank %d: %.300q", rank, r.Data)
	default:
		return garbled(rank)
	}
}

// replyFor is the reverse of errorOf.
func replyFor(err error) message.Reply {
	lost, isLost := errors.AsType[*LostError](err)
	switch {
	case err == nil:
		return message.Reply{}
	case isLost:
		return message.Reply{Status: message.Lost, A: uint64(lost.Rank)}
	case errors.Is(err, ErrClosed):
		return message.Reply{Status: message.Closed}
	case errors.Is(err, ErrBadAddress):
		return message.Reply{Status: message.BadAddress, Data: []byte(strings.TrimPrefix(err.Error(), ErrBadAddress.Error()+": "))}
	}
	return message.Failure(err.Error())
}
