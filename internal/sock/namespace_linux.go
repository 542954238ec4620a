package sock

import (
	"cmp"
	"os"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/reason"
)

// cookieOf gives zero before Linux 5.14, where all sockets thus count as the process's.
func cookieOf(fd int) Namespace {
	cookie, _ := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return Namespace(cookie)
}

// home is the namespace of the threads that no goroutine has locked. It is zero until a
// descriptor could be had to ask with.
var home struct {
	sync.Mutex
	cookie Namespace
}

func homeCookie() Namespace {
	home.Lock()
	defer home.Unlock()
	if home.cookie == 0 {
		apart(func() {
			if fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0); err == nil {
				home.cookie = cookieOf(fd)
				_ = unix.Close(fd)
			}
		})
	}
	return home.cookie
}

// apart calls f on another goroutine, and so off a thread that the caller has locked.
func apart(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	<-done
}

// NamespaceOf returns the network namespace of a socket.
func NamespaceOf(raw syscall.RawConn) (n Namespace) {
	_ = raw.Control(func(fd uintptr) { n = cookieOf(int(fd)) })
	if n != Home {
		if own := homeCookie(); own == n || own == 0 {
			return Home
		}
	}
	return n
}

// Within calls f on a thread in the namespace of a socket, so that the sockets which f
// makes are there too. The caller's thread must be the process's usual one if n is Home.
func (n Namespace) Within(raw syscall.RawConn, f func()) (err error) {
	if n == Home {
		f()
		return nil
	}
	apart(func() {
		runtime.LockOSThread()
		var back *os.File
		if back, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			runtime.UnlockOSThread()
			return
		}
		defer back.Close()
		if err = enter(raw); err == nil {
			f()
		}
		// A thread that cannot go back ends with its goroutine.
		if err != nil || unix.Setns(int(back.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
	})
	if err != nil {
		return reason.Wrap(reason.Namespace, "entering the socket's network namespace", err)
	}
	return nil
}

func enter(raw syscall.RawConn) (err error) {
	var namespace int
	closed := raw.Control(func(fd uintptr) { namespace, err = unix.IoctlRetInt(int(fd), unix.SIOCGSKNS) })
	if err = cmp.Or(closed, err); err != nil {
		return err
	}
	defer func() { _ = unix.Close(namespace) }()
	return unix.Setns(namespace, unix.CLONE_NEWNET)
}
