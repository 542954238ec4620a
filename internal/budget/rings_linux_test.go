package budget

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/internal/settings"
)

func TestGroupLimit(t *testing.T) {
	const v1, v2, host = "4:memory:/pod/app\n3:cpu,cpuacct:/x\n", "0::/pod/app\n", 8 * settings.GiB
	for name, c := range map[string]struct {
		groups string
		files  map[string]string
		want   settings.Size
	}{
		"no groups":     {want: host},
		"v2, none":      {v2, map[string]string{"pod/app/memory.max": "max\n"}, host},
		"v2, own":       {v2, map[string]string{"pod/app/memory.max": "67108864\n"}, 64 * settings.MiB},
		"v2, throttled": {v2, map[string]string{"pod/app/memory.max": "max\n", "pod/app/memory.high": "1048576\n"}, settings.MiB},
		"v2, parent":    {v2, map[string]string{"pod/app/memory.max": "67108864\n", "pod/memory.max": "1048576\n"}, settings.MiB},
		"v2, container": {"0::/\n", map[string]string{"memory.max": "1048576\n"}, settings.MiB},
		"v1, none":      {v1, map[string]string{"memory/pod/app/memory.limit_in_bytes": "9223372036854771712\n"}, host},
		"v1, container": {v1, map[string]string{"memory/memory.limit_in_bytes": "1048576\n"}, settings.MiB},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(c.groups)}}
		for file, text := range c.files {
			root["sys/fs/cgroup/"+file] = &fstest.MapFile{Data: []byte(text)}
		}
		assert.Equal(t, c.want, min(groupLimit(root), host), name)
	}
}
