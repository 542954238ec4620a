package shm

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/ringbuf"
)

// A page of a ring is charged to the process that touches it first, which is its writer. So
// each side draws on its budget for its outgoing ring alone, and only as far as that has grown.

// linkCost is what a link draws to begin with: the first of its ring, and its board and state.
const linkCost = link.FirstWindow + 4*settings.KiB

func (s *session) CheckLimits(ringbuf.Size) error {
	err := s.budget.TakeToGrow(linkCost)
	if err == nil {
		s.budget.Return(linkCost)
	}
	return err
}

func (d *driver) Trim(ring []byte) { _ = unix.Madvise(ring[:cap(ring)], unix.MADV_REMOVE) }

func (d *driver) Resize(window int) bool {
	budget, more := d.arena.session.budget, settings.Size(max(window, link.FirstWindow)-d.window)
	switch {
	case more <= 0:
		budget.Shrink(-more)
	case !budget.Grow(more, settings.Size(d.window-link.FirstWindow)):
		return false
	case !populate(d.chunk.ring(int(d.place.slot), d.arena.session.role), d.window, window):
		budget.Shrink(more)
		return false
	}
	d.window += int(more)
	return true
}

// populate has a shortage show as an error, where the first write to a page would get SIGBUS.
// Linux before 5.14 cannot.
func populate(ring []byte, from, to int) bool {
	err := unix.Madvise(ring[from-from%unix.Getpagesize():to], unix.MADV_POPULATE_WRITE)
	return !errors.Is(err, unix.EFAULT) && !errors.Is(err, unix.ENOMEM)
}
