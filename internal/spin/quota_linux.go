package spin

import (
	"fmt"
	"io/fs"
	"runtime"

	"github.com/go-rdma/rdma/internal/cgroup"
)

// hasQuota reports whether a control group lets the process use less time than
// its processors have. root is the file system's.
func hasQuota(root fs.FS) bool {
	for group := range cgroup.Binding(root, "cpu") {
		if binds(group("cpu.max")) || binds(group("cpu.cfs_quota_us")+group("cpu.cfs_period_us")) {
			return true
		}
	}
	return false
}

// binds reads a quota and its period.
func binds(text string) bool {
	var quota, period int64
	_, err := fmt.Sscan(text, &quota, &period)
	return err == nil && quota > 0 && quota < period*int64(runtime.NumCPU())
}
