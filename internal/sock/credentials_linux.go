package sock

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// PeerOf returns who dialed a Unix socket, or who listens at its far end.
func PeerOf(c *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, _ := c.SyscallConn() // fails for a nil socket only
	closed := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return peer, cmp.Or(closed, err)
}

// UnmappedUser returns the id that stands for every user whom this namespace
// has no id for, so that two users with it need not be the same. In a namespace
// that knows all users it returns an id that nobody has.
var UnmappedUser = sync.OnceValue(func() UID {
	ids, err := os.ReadFile("/proc/self/uid_map")
	if err != nil || strings.Join(strings.Fields(string(ids)), " ") == "0 0 4294967295" {
		return ^UID(0)
	}
	overflow := UID(65534)
	if text, err := os.ReadFile("/proc/sys/kernel/overflowuid"); err == nil {
		_, _ = fmt.Sscan(string(text), &overflow)
	}
	return overflow
})
