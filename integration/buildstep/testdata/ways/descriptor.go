package main

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func byFile(c *net.TCPConn, data []byte) ([]byte, error) {
	f := must(c.File())
	defer f.Close()
	check(c.Close())
	return inPieces(data, f.Read, f.Write)
}

// byFileAndConn lets the connection and its duplicate take turns.
func byFileAndConn(c *net.TCPConn, data []byte) ([]byte, error) {
	f := must(c.File())
	defer f.Close()
	alternate := func(a, b transfer) transfer {
		return func(p []byte) (int, error) {
			a, b = b, a
			return a(p[:min(len(p), 5000)])
		}
	}
	return inPieces(data, alternate(c.Read, f.Read), alternate(f.Write, c.Write))
}

var midways int

// byFileMidway takes the descriptor later each time, with bytes on their way and a Read in
// progress. So it meets each stage of an upgrade.
func byFileMidway(c *net.TCPConn, data []byte) ([]byte, error) {
	midways++
	at := midways * 7919 % (len(data) / 2)
	return whileSending(c, len(data), func() {
		for p := range slices.Chunk(data[:at], 4000) {
			must(c.Write(p))
		}
		f := must(c.File())
		defer f.Close()
		must(f.Write(data[at:]))
	})
}

// byFileAfterClose requires that deadlines and Close end the connection's calls, and leave its
// duplicate alone.
func byFileAfterClose(c *net.TCPConn, data []byte) ([]byte, error) {
	ended := make(chan error)
	read := func() {
		_, err := c.Read(make([]byte, 1))
		ended <- err
	}
	go read()
	runtime.Gosched()
	f := must(c.File())
	defer f.Close()
	check(c.SetReadDeadline(time.Now()))
	timeout := <-ended
	check(c.SetReadDeadline(time.Time{}))
	go read()
	runtime.Gosched()
	check(c.Close())
	if closed := <-ended; !errors.Is(timeout, os.ErrDeadlineExceeded) || !errors.Is(closed, net.ErrClosed) || c.Close() == nil {
		panic(errors.Join(timeout, closed))
	}
	return inPieces(data, f.Read, f.Write)
}

func byFileConn(c *net.TCPConn, data []byte) ([]byte, error) {
	f := must(c.File())
	other := must(net.FileConn(f)).(*net.TCPConn)
	defer other.Close()
	check(errors.Join(f.Close(), c.Close(), other.SetNoDelay(true)))
	if other.LocalAddr().String() != c.LocalAddr().String() || other.RemoteAddr().String() != c.RemoteAddr().String() {
		panic("the addresses have changed")
	}
	return plain(other, data)
}

func init() {
	commands["child"] = func([]string) {
		f := os.NewFile(3, "")
		must(os.Stdout.Write(must(inPieces(must(io.ReadAll(os.Stdin)), f.Read, f.Write))))
	}
}

func init() {
	// successor accepts once on the listener that it has inherited.
	commands["successor"] = func([]string) {
		c := must(must(net.FileListener(os.NewFile(3, ""))).Accept())
		must(c.Write([]byte("the successor has accepted\n")))
	}
	// handover keeps its listener open, accepts nothing, and dials there.
	commands["handover"] = func([]string) {
		l := must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
		defer l.Close()
		successor := exec.Command(must(os.Executable()), "successor")
		successor.Stderr, successor.ExtraFiles = os.Stderr, []*os.File{must(l.File())}
		c := must(net.Dial("tcp", l.Addr().String()))
		check(errors.Join(successor.Start(), c.SetDeadline(time.Now().Add(time.Minute))))
		defer successor.Process.Kill()
		must(io.Copy(os.Stdout, c))
	}
}

func byChild(c *net.TCPConn, data []byte) ([]byte, error) {
	f := must(c.File())
	defer f.Close()
	check(c.Close())
	child := exec.Command(must(os.Executable()), "child")
	child.Stdin, child.Stderr, child.ExtraFiles = bytes.NewReader(data), os.Stderr, []*os.File{f}
	return child.Output()
}

func byDescriptor(fd int, c *net.TCPConn, data []byte) ([]byte, error) {
	f := os.NewFile(uintptr(fd), "")
	defer f.Close()
	check(c.Close())
	return inPieces(data, f.Read, f.Write)
}

func byDup(c *net.TCPConn, data []byte) ([]byte, error) {
	var duplicate int
	control(c, func(fd int) { duplicate = must(unix.Dup(fd)) })
	return byDescriptor(duplicate, c, data)
}

func byMessage(c *net.TCPConn, data []byte) (_ []byte, err error) {
	a, b := unixPair()
	defer a.Close()
	defer b.Close()
	control(c, func(fd int) { _, _, err = a.(*net.UnixConn).WriteMsgUnix([]byte{0}, unix.UnixRights(fd), nil) })
	if errors.Is(err, syscall.EPERM) {
		return nil, errRefused
	}
	check(err)
	rights := make([]byte, unix.CmsgSpace(4))
	_, _, _, _, err = b.(*net.UnixConn).ReadMsgUnix(make([]byte, 1), rights)
	check(err)
	return byDescriptor(must(unix.ParseUnixRights(&must(unix.ParseSocketControlMessage(rights))[0]))[0], c, data)
}

func fromControl(c *net.TCPConn) (kept int) {
	control(c, func(fd int) { kept = fd })
	return kept
}

func fromRawRead(c *net.TCPConn) (kept int) {
	check(must(c.SyscallConn()).Read(func(fd uintptr) bool { kept = int(fd); return true }))
	return kept
}

func eventLoop(descriptor func(*net.TCPConn) int) way {
	return func(c *net.TCPConn, data []byte) ([]byte, error) {
		fd, epoll := descriptor(c), must(unix.EpollCreate1(unix.EPOLL_CLOEXEC))
		defer unix.Close(epoll)
		err := unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{})
		if err == syscall.EPERM {
			return nil, errRefused
		}
		check(err)
		when := func(events uint32, f call) transfer {
			return func(p []byte) (int, error) {
				check(unix.EpollCtl(epoll, unix.EPOLL_CTL_MOD, fd, &unix.EpollEvent{Events: events}))
				for {
					if _, err := unix.EpollWait(epoll, make([]unix.EpollEvent, 1), -1); err != syscall.EINTR {
						check(err)
						return f(fd, p)
					}
				}
			}
		}
		return inPieces(data, when(unix.EPOLLIN, unixRead), when(unix.EPOLLOUT, unixWrite))
	}
}
