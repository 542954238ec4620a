package integration

import (
	"debug/elf"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

const selfdial = "integration/testdata/selfdial"

// runSelfdial returns the line that a build of selfdial prints.
func runSelfdial(t *testing.T, host lab.Host, program, transports string) string {
	t.Helper()
	p := host.Exec(t, lab.Options{Env: []string{
		"RDMANET_TRANSPORTS=" + transports, "RDMANET_SETUP_TIMEOUT=20s", "RDMANET_STALL_TIMEOUT=20s",
	}}, program, host.Addr().String())
	line := p.Line(t)
	require.NoError(t, p.Wait(t))
	return line
}

func TestBuildWithoutCgoIsStaticAndSaysSo(t *testing.T) {
	requireLinux(t)
	program := lab.Program(t, selfdial, "CGO_ENABLED=0")
	file, err := elf.Open(program)
	require.NoError(t, err)
	defer file.Close()
	assert.False(t, slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool {
		return p.Type == elf.PT_INTERP || p.Type == elf.PT_DYNAMIC
	}), "the program is linked dynamically")

	assert.Equal(t, "hello shm []", runSelfdial(t, lab.Loopback(), program, ""))
	if runtime.GOARCH == "amd64" || runtime.GOARCH == "arm64" {
		assert.Equal(t, "hello tcp [static-build]", runSelfdial(t, lab.Loopback(), program, "rdma,tcp"))
	}
}

func TestRDMABuildWithoutCgoNeedsTheTag(t *testing.T) {
	here, _ := lab.RDMAHosts(t)
	static := lab.Program(t, selfdial, "CGO_ENABLED=0")
	assert.Equal(t, "hello tcp [static-build]", runSelfdial(t, here, static, "rdma,tcp"))
	tagged := lab.Program(t, selfdial, "CGO_ENABLED=0", "-tags=rdmanet_dlopen")
	assert.Equal(t, "hello rdma []", runSelfdial(t, here, tagged, "rdma,tcp"))
}

func TestProgramLinksNeitherGRPCNorHTTP(t *testing.T) {
	output, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "./testdata/selfdial").Output()
	require.NoError(t, err)
	packages := strings.Fields(string(output))
	require.Contains(t, packages, "github.com/go-rdma/rdma/rdmanet")
	for _, name := range packages {
		assert.NotRegexp(t, `^(google\.golang\.org/|net/http|testing)`, name)
	}
}
