package budget

import (
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/settings"
)

// unlimited is the budget of a process that the kernel sets no limit: pinned
// memory cannot be reclaimed, so it needs one all the same.
const unlimited = settings.GiB

// DefaultPinned returns the default budget: RLIMIT_MEMLOCK, or 1 GiB if there is no
// limit or CAP_IPC_LOCK lifts it.
func DefaultPinned() settings.Size {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur > 1<<60 {
		return unlimited
	}
	if size := settings.Size(limit.Cur); size > unlimited || !mayLockAll() {
		return size
	}
	return unlimited
}

// mayLockAll reports whether the process has CAP_IPC_LOCK where it counts, which
// is in the first user namespace.
func mayLockAll() bool {
	const firstUserNamespace = 0xEFFFFFFD // PROC_USER_INIT_INO
	var sets [2]unix.CapUserData
	var namespace unix.Stat_t
	return unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) == nil &&
		sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 &&
		unix.Stat("/proc/self/ns/user", &namespace) == nil && namespace.Ino == firstUserNamespace
}
