package site

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
)

func TestOnlyActivePortsWithImmediateDataCount(t *testing.T) {
	class := fstest.MapFS{}
	for name, text := range map[string]string{
		"roce/ports/1/state":             "4: ACTIVE",
		"roce/ports/1/gid_attrs/ndevs/0": "eth0",
		"roce/ports/2/state":             "1: DOWN",
		"roce/ports/2/gid_attrs/ndevs/0": "eth1",
		"siw/node_type":                  "4: RNIC",
		"siw/ports/1/state":              "4: ACTIVE",
		"siw/ports/1/gid_attrs/ndevs/0":  "eth2",
		"ib/ports/1/state":               "4: ACTIVE",
		"ib/ports/1/link_layer":          "InfiniBand",
		"ib/device/net/ib0/mtu":          "2044",
	} {
		class[name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	assert.Equal(t, []string{"ib0", "eth0"}, activeInterfaces(class))
}
