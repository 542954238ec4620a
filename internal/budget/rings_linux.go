package budget

import (
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/cgroup"
	"github.com/go-rdma/rdma/internal/settings"
)

// ringsShare leaves a program nearly all the memory that it has on TCP, where socket buffers
// would take some of it too.
const ringsShare = 32

// DefaultRings returns a small part of the memory of the process's control group, or of its host.
func DefaultRings() settings.Size {
	var host unix.Sysinfo_t
	_ = unix.Sysinfo(&host) // fails for a bad pointer only
	return memoryLimit(os.DirFS("/"), settings.Size(host.Totalram)*settings.Size(host.Unit)) / ringsShare
}

func memoryLimit(root fs.FS, limit settings.Size) settings.Size {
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
