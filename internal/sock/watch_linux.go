package sock

import (
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Watcher tells when a socket has input or has ended, without reading it and without
// a goroutine of its own. It is independent of the socket's deadlines and of its Read.
type Watcher struct {
	Socket *net.TCPConn
	// Ready is called once for each Arm, on a goroutine that all watchers share.
	Ready func()

	armed  atomic.Bool
	id     int32 // zero until it is first armed
	closed bool
}

// watchers share one epoll instance, which is itself in Go's poller. It is kept for
// watchRest after its last watcher, for the sake of a series of short connections.
var watchers struct {
	sync.Mutex
	file *os.File
	fd   atomic.Int64 // of the file, plus one
	all  map[int32]*Watcher
	last int32
	rest *time.Timer
}

const (
	watchRest = 50 * time.Millisecond
	// watchRetry is how soon Ready is called if there is no descriptor to watch with.
	watchRetry = 10 * time.Millisecond
)

// Arm asks for one call of Ready, at once if the socket is ready now.
func (w *Watcher) Arm() {
	if w.armed.Load() { // as before most sleeps, which then share no lock
		return
	}
	watchers.Lock()
	defer watchers.Unlock()
	if w.armed.Load() || w.closed {
		return
	}
	if w.armed.Store(true); w.add() != nil {
		time.AfterFunc(watchRetry, w.fire)
	}
}

func (w *Watcher) add() (err error) {
	if err := openWatchers(); err != nil {
		return err
	}
	op := unix.EPOLL_CTL_MOD
	if w.id == 0 {
		for op = unix.EPOLL_CTL_ADD; w.id == 0 || watchers.all[w.id] != nil; w.id = watchers.last {
			watchers.last++
		}
		watchers.all[w.id] = w
	}
	epoll := int(watchers.fd.Load() - 1)
	event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLRDHUP | unix.EPOLLONESHOT, Fd: w.id}
	_ = control(w.Socket, func(fd int) {
		if err = unix.EpollCtl(epoll, op, fd, &event); errors.Is(err, unix.ENOENT) {
			err = unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &event)
		}
	})
	return err
}

// IsWatchers reports whether an epoll instance is the watchers'. It takes no lock.
func IsWatchers(epoll int) bool { return epoll >= 0 && watchers.fd.Load() == int64(epoll)+1 }

func openWatchers() error {
	if watchers.file != nil {
		return nil
	}
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	_ = unix.SetNonblock(fd, true)
	watchers.file, watchers.all = os.NewFile(uintptr(fd), "watchers"), map[int32]*Watcher{}
	watchers.fd.Store(int64(fd) + 1)
	go serveWatchers(watchers.file)
	return nil
}

func serveWatchers(file *os.File) {
	raw, _ := file.SyscallConn() // fails for a nil file only
	var events [64]unix.EpollEvent
	n := 0
	wait := func(fd uintptr) bool {
		var err error
		for n, err = unix.EpollWait(int(fd), events[:], 0); errors.Is(err, unix.EINTR); {
			n, err = unix.EpollWait(int(fd), events[:], 0)
		}
		return n > 0
	}
	for raw.Read(wait) == nil {
		for _, event := range events[:n] {
			watchers.Lock()
			w := watchers.all[event.Fd]
			watchers.Unlock()
			if w != nil {
				w.fire()
			}
		}
	}
}

func (w *Watcher) fire() {
	w.armed.Store(false)
	w.Ready()
}

// Close ends the watching. Closing the socket takes it out of the epoll instance.
func (w *Watcher) Close() {
	watchers.Lock()
	defer watchers.Unlock()
	if w.closed = true; w.id == 0 {
		return
	}
	delete(watchers.all, w.id)
	switch w.id = 0; {
	case len(watchers.all) > 0:
	case watchers.rest == nil:
		watchers.rest = time.AfterFunc(watchRest, closeWatchers)
	default:
		watchers.rest.Reset(watchRest)
	}
}

func closeWatchers() {
	watchers.Lock()
	file := watchers.file
	if len(watchers.all) > 0 || file == nil {
		watchers.Unlock()
		return
	}
	watchers.file = nil
	watchers.fd.Store(0)
	watchers.Unlock()
	_ = file.Close()
}
