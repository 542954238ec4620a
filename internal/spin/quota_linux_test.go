package spin

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
)

func TestQuota(t *testing.T) {
	const v1, v2 = "4:memory:/x\n3:cpu,cpuacct:/pod/app\n", "0::/pod/app\n"
	const mounts = "29 22 0:26 / /sys/fs/cgroup rw - cgroup2 none rw\n30 29 0:27 /pod/app /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
	for name, c := range map[string]struct {
		groups string
		files  map[string]string
		want   bool
	}{
		"no groups":      {},
		"v2, none":       {v2, map[string]string{"pod/app/cpu.max": "max 100000\n"}, false},
		"v2, own":        {v2, map[string]string{"pod/app/cpu.max": "50000 100000\n"}, true},
		"v2, parent":     {v2, map[string]string{"pod/app/cpu.max": "max 100000\n", "pod/cpu.max": "50000 100000\n"}, true},
		"v2, container":  {"0::/\n", map[string]string{"cpu.max": "50000 100000\n"}, true},
		"v2, above need": {v2, map[string]string{"pod/app/cpu.max": "999900000 100000\n"}, false},
		"v1, none":       {v1, map[string]string{"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, false},
		"v1, container":  {v1, map[string]string{"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, true},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(c.groups)}, "proc/self/mountinfo": {Data: []byte(mounts)}}
		for file, text := range c.files {
			root["sys/fs/cgroup/"+file] = &fstest.MapFile{Data: []byte(text)}
		}
		assert.Equal(t, c.want, hasQuota(root), name)
	}
}
