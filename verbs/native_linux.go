//go:build linux && (amd64 || arm64) && (cgo || rdmanet_dlopen)

package verbs

import (
	"fmt"
	"os"
	"runtime"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// openLibrary loads a shared library for good and looks up its functions.
func openLibrary(name string, symbols []symbol) error {
	runtime.LockOSThread() // the loader keeps the cause of a failure for each thread
	defer runtime.UnlockOSThread()
	defer keepSystemStack()()
	library, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrNoLibrary, err)
	}
	for _, s := range symbols {
		address, err := purego.Dlsym(library, s.name)
		if err != nil {
			return fmt.Errorf("%w: %w", ErrNoLibrary, err)
		}
		*s.function = function{name: s.name, address: address}
	}
	return nil
}

// pollable returns a duplicate of a library's descriptor that is in Go's
// poller. Both become non-blocking.
func pollable(fd int32, name string) (*os.File, error) {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	return os.NewFile(uintptr(duplicate), name), nil
}

// identify returns the zero value if fd is not open.
func identify(fd int32) inode {
	var st unix.Stat_t
	if unix.Fstat(int(fd), &st) != nil {
		return inode{}
	}
	return inode{device: st.Dev, number: st.Ino}
}

// revoke closes the files behind a library's descriptors. The numbers stay
// taken, by a file that refuses commands, until the library closes them.
func revoke(fds ...int32) {
	null, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	for _, fd := range fds {
		_ = unix.Dup3(null, int(fd), unix.O_CLOEXEC)
	}
	_ = unix.Close(null)
}
