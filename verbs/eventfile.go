package verbs

import (
	"os"
	"sync"
	"syscall"
)

// eventFile waits in Go's poller for the events on a library's descriptor.
type eventFile struct {
	owner *lifetime
	file  *os.File // a duplicate: the library closes the original
	raw   syscall.RawConn
	get   *function             // names the failure of an attempt
	ready func(fd uintptr) bool // made once, so that waiting does not allocate

	mu    sync.Mutex // held for a whole wait
	errno syscall.Errno
}

// open prepares to wait on fd. The function attempt takes one event, or fails
// with EAGAIN. It never runs once the owner has been destroyed.
func (e *eventFile) open(owner *lifetime, fd int32, get *function, attempt func() syscall.Errno) error {
	file, err := pollable(fd, get.name)
	if err != nil {
		return err
	}
	raw, err := file.SyscallConn()
	if err != nil {
		_ = file.Close()
		return err
	}
	e.owner, e.file, e.raw, e.get = owner, file, raw, get
	e.ready = func(uintptr) bool {
		for e.errno = attempt(); e.errno == syscall.EINTR; {
			e.errno = attempt()
		}
		return e.errno != syscall.EAGAIN
	}
	return nil
}

// wait returns once an attempt has succeeded. The caller holds e.mu.
func (e *eventFile) wait() error {
	err := e.raw.Read(e.ready)
	switch {
	case err == nil && e.errno == 0:
		return nil
	case err == nil:
		return e.get.failure(e.errno)
	case e.raw.Control(func(uintptr) {}) != nil:
		return ErrClosed
	}
	return err
}

// close wakes waiters, and closes the owner once no attempt is running.
func (e *eventFile) close() error {
	_ = e.file.Close() // fails only when repeated
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.owner.close()
}
