package shm

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/wire"
)

// peeked is what a session has read, and left in its socket. Taking a message out wakes the
// sender's poller thread and draws it to this core, which cost HTTP 15% when it was done for
// each doorbell.
//
// A sender that has found the socket full hears of room only once three quarters of it are
// free, and what is left here can take up more than the rest. So a full socket has to hold at
// least limit bytes of messages, and a reader that has reached the limit leaves none when it
// next catches up.
type peeked struct {
	bytes, limit int
	mayBeFull    bool // some have been discarded since the reader last caught up
}

const (
	maxPeekedMessages = 24
	// The kernel counts about 1 KiB for a message that comes alone, and up to half of the send
	// buffer for the rest of a batch. So a full socket has a message for each bufferPerMessage.
	bufferPerMessage = 8 << 10
)

// init takes this end's send buffer for the peer's. Both have the host's default.
func (p *peeked) init(socket int) error {
	buffer, err := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUF)
	if err != nil {
		return os.NewSyscallError("getsockopt SO_SNDBUF", err)
	}
	p.limit = min(maxPeekedMessages, buffer/bufferPerMessage) * wire.MessageSize
	return os.NewSyscallError("setsockopt SO_PEEK_OFF", unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_PEEK_OFF, 0))
}

// add takes the bytes of one read. A descriptor is not left in flight.
func (p *peeked) add(socket uintptr, n int, hasFile bool, scratch []byte) {
	if p.bytes += n; hasFile || p.bytes >= p.limit {
		p.mayBeFull = true
		p.discard(socket, scratch)
	}
}

// caughtUp follows a read that has found nothing new.
func (p *peeked) caughtUp(socket uintptr, scratch []byte) {
	if p.mayBeFull {
		p.mayBeFull = false
		p.discard(socket, scratch)
	}
}

func (p *peeked) discard(socket uintptr, scratch []byte) {
	for n := 1; n > 0 && p.bytes > 0; p.bytes -= n {
		n = discard(socket, scratch[:min(p.bytes, len(scratch))])
	}
}
