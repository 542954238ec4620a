package main

import (
	"bytes"
	"io"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// A call is a system call or two that do not block. Its buffers are on its stack.
type call func(fd int, p []byte) (int, error)

const onStack = 1500

// rawWith makes each call on a new goroutine, whose stack has to grow while the engine serves it.
func rawWith(read, write call) way {
	inside := func(turn func(func(uintptr) bool) error, f call) transfer {
		return func(p []byte) (n int, err error) {
			done := make(chan error)
			go func() {
				done <- turn(func(fd uintptr) bool {
					n, err = f(int(fd), p)
					return err != syscall.EAGAIN && err != syscall.EINTR
				})
			}()
			if check(<-done); n == 0 && err == nil {
				err = io.EOF
			}
			return max(n, 0), err
		}
	}
	return func(c *net.TCPConn, data []byte) ([]byte, error) {
		raw := must(c.SyscallConn())
		return inPieces(data, inside(raw.Read, read), inside(raw.Write, write))
	}
}

func sysRead(fd int, p []byte) (int, error) {
	var b [onStack]byte
	n, err := syscall.Read(fd, b[:min(len(p), len(b))])
	return copy(p, b[:max(n, 0)]), err
}

func sysWrite(fd int, p []byte) (int, error) {
	var b [4 * onStack]byte
	return syscall.Write(fd, b[:copy(b[:], p)])
}

func unixRead(fd int, p []byte) (int, error)  { return unix.Read(fd, p) }
func unixWrite(fd int, p []byte) (int, error) { return unix.Write(fd, p) }

func readv(fd int, p []byte) (int, error) {
	var b [onStack]byte
	room := b[:min(len(p), len(b))]
	n, err := unix.Readv(fd, [][]byte{room[:len(room)/2], room[len(room)/2:]})
	return copy(p, b[:max(n, 0)]), err
}

func writev(fd int, p []byte) (int, error) {
	return unix.Writev(fd, [][]byte{p[:len(p)/2], p[len(p)/2:]})
}

func recvmsg(fd int, p []byte) (int, error) {
	var b [onStack]byte
	n, _, _, _, err := syscall.Recvmsg(fd, b[:min(len(p), len(b))], nil, 0)
	return copy(p, b[:max(n, 0)]), err
}

func sendmsg(fd int, p []byte) (int, error) { return syscall.SendmsgN(fd, p, nil, nil, 0) }

func peekThenRead(fd int, p []byte) (int, error) {
	var b [100]byte
	seen, _, err := unix.Recvfrom(fd, b[:min(len(p), len(b))], unix.MSG_PEEK|unix.MSG_DONTWAIT)
	if err != nil {
		return 0, err
	}
	n, err := sysRead(fd, p)
	if check(err); n < seen || !bytes.Equal(p[:seen], b[:seen]) {
		panic("the read differs from the peek")
	}
	return n, nil
}

func pollThenRead(fd int, p []byte) (int, error) {
	set := [1]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	ready, err := unix.Poll(set[:], 0)
	if err != nil {
		return 0, err
	}
	if ready == 0 {
		return 0, syscall.EAGAIN
	}
	if set[0].Fd != int32(fd) || set[0].Revents != unix.POLLIN || must(unix.IoctlGetInt(fd, unix.SIOCINQ)) == 0 {
		panic("poll has found no input")
	}
	return must(sysRead(fd, p)), nil
}
