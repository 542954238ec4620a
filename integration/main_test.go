package integration

import (
	"testing"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

func TestMain(m *testing.M) {
	lab.Main(m, map[string]lab.Role{
		"serve": serveRole,
		"probe": probeRole,
		"send":  sendRole,
		"drain": drainRole,
		"hoard": hoardRole,
		"storm": stormRole,
	})
}
