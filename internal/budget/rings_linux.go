package budget

import (
	"fmt"
	"io/fs"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/cgroup"
	"github.com/go-rdma/rdma/internal/settings"
)

// The shares of memory that rings may take. A container's limit is sized for its program on
// TCP, which must go on fitting. Of a host's memory the kernel lets TCP take about a tenth.
const groupShare, hostShare = 64, 8

// DefaultRings returns a small part of the memory of the process's control group, or of its host.
func DefaultRings() settings.Size {
	var host unix.Sysinfo_t
	_ = unix.Sysinfo(&host) // fails for a bad pointer only
	all := settings.Size(host.Totalram) * settings.Size(host.Unit)
	return min(all/hostShare, groupLimit(os.DirFS("/"))/groupShare)
}

func groupLimit(root fs.FS) settings.Size {
	limit := settings.Size(math.MaxInt64)
	for group := range cgroup.Binding(root, "memory") {
		for _, file := range []string{"memory.max", "memory.high", "memory.limit_in_bytes"} {
			var n int64
			if _, err := fmt.Sscan(group(file), &n); err == nil {
				limit = min(limit, settings.Size(n))
			}
		}
	}
	return limit
}
