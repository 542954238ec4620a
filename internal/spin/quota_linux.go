package spin

import (
	"fmt"
	"io/fs"
	"path"
	"runtime"
	"slices"
	"strings"
)

// hasQuota reports whether a control group lets the process use less time than
// its processors have. root is the file system's.
func hasQuota(root fs.FS) bool {
	read := func(name ...string) string {
		text, _ := fs.ReadFile(root, path.Join(name...))
		return string(text)
	}
	for line := range strings.Lines(read("proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && !slices.Contains(strings.Split(fields[1], ","), "cpu") {
			continue
		}
		// A parent's quota binds too. In a container the top of the mount is
		// the process's own group, whatever its name.
		for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
			v1, v2 := path.Join("sys/fs/cgroup/cpu", group), path.Join("sys/fs/cgroup", group)
			if binds(read(v2, "cpu.max")) || binds(read(v1, "cpu.cfs_quota_us")+read(v1, "cpu.cfs_period_us")) {
				return true
			}
			if group == "/" {
				break
			}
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
