package provider

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
)

// checkMemlock keeps libibverbs from starting under a limit that it would warn
// about on standard error. No connection fits into so little.
func checkMemlock() error {
	const warnsUpTo = uint64(32 * settings.KiB)
	var limit unix.Rlimit
	if os.Geteuid() != 0 && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur <= warnsUpTo {
		return reason.New(reason.Memlock, fmt.Sprintf("this process may lock only %v", settings.Size(limit.Cur)))
	}
	return nil
}
