package spin

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// yieldThread lets another thread have this core, if one is waiting for it.
func yieldThread() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// awaitNetpoll returns once Go's network poller has run.
func awaitNetpoll() {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return
	}
	event := os.NewFile(uintptr(fd), "netpoll")
	defer event.Close()
	raw, _ := event.SyscallConn() // fails for a nil file only
	posted := false
	_ = raw.Read(func(uintptr) bool {
		if posted {
			return true
		}
		_, err := unix.Write(fd, []byte{1, 0, 0, 0, 0, 0, 0, 1})
		posted = true
		return err != nil
	})
}

var underQuota = sync.OnceValue(func() bool { return hasQuota(os.DirFS("/")) })
