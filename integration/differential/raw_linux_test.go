package differential

import (
	"cmp"
	"errors"
	"io"
	"net"
	"syscall"
)

// rawConn reads and writes by system calls inside SyscallConn, as pools and grpc-go do.
type rawConn struct{ syscall.RawConn }

func rawOf(c net.Conn) rawConn { return rawConn{must(c.(syscall.Conn).SyscallConn())} }

// Read peeks first, which must take nothing.
func (c rawConn) Read(p []byte) (n int, err error) {
	var peeked [1]byte
	outer := c.RawConn.Read(func(fd uintptr) bool {
		if n, _, err = syscall.Recvfrom(int(fd), peeked[:], syscall.MSG_PEEK); n > 0 {
			n, err = syscall.Read(int(fd), p)
		}
		return !errors.Is(err, syscall.EAGAIN)
	})
	switch err = cmp.Or(outer, err); {
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.EOF
	case p[0] != peeked[0]:
		return n, errors.New("the peek showed another byte")
	}
	return n, nil
}

func (c rawConn) Write(p []byte) (total int, err error) {
	outer := c.RawConn.Write(func(fd uintptr) bool {
		for err = nil; total < len(p) && err == nil; {
			var n int
			n, err = syscall.SendmsgN(int(fd), p[total:], nil, nil, syscall.MSG_NOSIGNAL)
			total += n
		}
		return !errors.Is(err, syscall.EAGAIN)
	})
	return total, cmp.Or(outer, err)
}
