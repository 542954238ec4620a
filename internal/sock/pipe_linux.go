package sock

import (
	"cmp"
	"errors"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// pipeSize is what package net asks for, and the most that Linux gives by default.
const pipeSize = 1 << 20

// Pipe holds bytes between two splices. It is filled only when it is empty, and asked
// for no more than it holds, so no call waits for the pipe itself.
type Pipe struct {
	r, w int
	held int
}

// NewPipe takes two descriptors.
func NewPipe() (*Pipe, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("pipe2", err)
	}
	_, _ = unix.FcntlInt(uintptr(fds[0]), unix.F_SETPIPE_SZ, pipeSize) // a smaller one only takes more calls
	return &Pipe{r: fds[0], w: fds[1]}, nil
}

// Close drops what the pipe holds.
func (p *Pipe) Close() { _, _ = unix.Close(p.r), unix.Close(p.w) }

// Len returns how many bytes the pipe holds.
func (p *Pipe) Len() int { return p.held }

// Fill waits for input on a stream socket, and moves some into the pipe. Each attempt is
// made by try, which may hold a lock around move: that never waits, takes at most limit
// bytes, and returns how many it took.
//
// The pipe stays empty without an error if try does not call move, or the kernel cannot
// splice from this socket. The end of the input is io.EOF.
func (p *Pipe) Fill(c syscall.Conn, try func(move func(limit int) int)) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	rawErr := raw.Read(func(fd uintptr) bool {
		err = nil
		try(func(limit int) int {
			if p.held, err = splice(int(fd), p.w, min(limit, pipeSize), unix.SPLICE_F_NONBLOCK); p.held == 0 && err == nil {
				err = io.EOF
			}
			return p.held
		})
		return !errors.Is(err, unix.EAGAIN)
	})
	if errors.Is(err, unix.EINVAL) {
		return nil
	}
	return cmp.Or(errors.Unwrap(rawErr), rawErr, err)
}

// Flush moves n of the pipe's bytes to a socket or a file. It waits for room as a write
// would, and returns how many it has moved.
func (p *Pipe) Flush(c syscall.Conn, n int) (moved int, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	rawErr := raw.Write(func(fd uintptr) bool {
		for err = nil; moved < n && err == nil; {
			var part int
			if part, err = splice(p.r, int(fd), n-moved, 0); part == 0 && err == nil {
				err = io.ErrShortWrite
			}
			moved += part
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	p.held -= moved
	return moved, cmp.Or(errors.Unwrap(rawErr), rawErr, err)
}

// Take empties the pipe into memory, for bytes that cannot be spliced after all.
func (p *Pipe) Take() ([]byte, error) {
	data := make([]byte, p.held)
	for p.held > 0 {
		n, err := unix.Read(p.r, data[len(data)-p.held:])
		if err != nil {
			return nil, os.NewSyscallError("read", err)
		}
		p.held -= n
	}
	return data, nil
}

func splice(from, to, limit, flags int) (int, error) {
	for {
		n, err := unix.Splice(from, nil, to, nil, limit, flags)
		if !errors.Is(err, unix.EINTR) {
			return max(int(n), 0), os.NewSyscallError("splice", err)
		}
	}
}
