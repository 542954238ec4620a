package budget

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/internal/settings"
)

func TestGroupLimit(t *testing.T) {
	const v1, v2, host = "4:hugetlb,memory:/pod/app\n3:cpu,cpuacct:/x\n0::/y\n", "0::/pod/app\n", 8 * settings.GiB
	const small, large, none = "1048576\n", "67108864\n", "9223372036854771712\n"
	mount1 := func(where string) string {
		return "30 25 0:27 / /cpu rw - cgroup cgroup rw,cpu,cpuacct\n31 25 0:28 " + where + " rw shared:9 - cgroup cgroup rw,hugetlb,memory\n"
	}
	mount2 := func(where string) string {
		return "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n29 22 0:26 " + where + " rw,nosuid shared:4 master:1 - cgroup2 none rw,nsdelegate\n"
	}
	type files = map[string]string
	for name, c := range map[string]struct {
		groups, mounts string
		files          files
		want           settings.Size
	}{
		"no groups":     {want: host},
		"not mounted":   {v2, "", files{"cg/pod/app/memory.max": small}, host},
		"v2, none":      {v2, mount2("/ /cg"), files{"cg/pod/app/memory.max": "max\n", "memory.max": small}, host},
		"v2, own":       {v2, mount2("/ /sys/fs/cgroup"), files{"sys/fs/cgroup/pod/app/memory.max": large}, 64 * settings.MiB},
		"v2, throttled": {v2, mount2("/ /cg"), files{"cg/pod/app/memory.max": "max\n", "cg/pod/app/memory.high": small}, settings.MiB},
		"v2, parent":    {v2, mount2("/ /cg"), files{"cg/pod/app/memory.max": large, "cg/pod/memory.max": small}, settings.MiB},
		"v2, sibling":   {v2, mount2("/ /cg"), files{"cg/pod/other/memory.max": small}, host},
		"v2, container": {"0::/\n", mount2("/ /cg"), files{"cg/memory.max": small}, settings.MiB},
		"v2, a part":    {v2, mount2("/pod /cg"), files{"cg/app/memory.max": small}, settings.MiB},
		"v2, elsewhere": {v2, mount2("/po /cg"), files{"cg/memory.max": small}, host},
		"v2, a space":   {v2, mount2(`/ /my\040groups`), files{"my groups/pod/memory.max": small}, settings.MiB},
		"v1, none":      {v1, mount1("/ /m"), files{"m/pod/app/memory.limit_in_bytes": none, "cpu/memory.limit_in_bytes": small}, host},
		"v1, parent":    {v1, mount1("/ /m"), files{"m/pod/app/memory.limit_in_bytes": none, "m/pod/memory.limit_in_bytes": small}, settings.MiB},
		"v1, container": {v1, mount1("/pod/app /m"), files{"m/memory.limit_in_bytes": small}, settings.MiB},
		"both versions": {v1, mount2("/ /unified") + mount1("/ /m"), files{"m/pod/app/memory.limit_in_bytes": small}, settings.MiB},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(c.groups)}, "proc/self/mountinfo": {Data: []byte(c.mounts)}}
		for file, text := range c.files {
			root[file] = &fstest.MapFile{Data: []byte(text)}
		}
		assert.Equal(t, c.want, min(groupLimit(root), host), name)
	}
}
