//go:build amd64 || arm64

package buildstep

import (
	"encoding/json"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const grpcModule = "google.golang.org/grpc@v1.85.0"

func TestGRPCsEndToEndTests(t *testing.T) {
	needFull(t)
	var module struct{ Dir string }
	require.NoError(t, json.Unmarshal([]byte(run(t, t.TempDir(), "go", "mod", "download", "-json", grpcModule).stdout), &module))
	dir, plain, converted := filepath.Join(module.Dir, "test"), filepath.Join(t.TempDir(), "plain"), filepath.Join(t.TempDir(), "converted")
	run(t, dir, "go", "test", "-vet=off", "-c", "-o", plain)
	run(t, dir, tool(t), "go", "test", "-vet=off", "-c", "-o", converted)
	reference, all := runTests(t, dir, plain)
	for _, mode := range []string{"background", "dial"} {
		got, byLoopback := runTests(t, dir, converted, "RDMANET_UPGRADE="+mode)
		compare(t, mode, reference, got)
		if t.Logf("%s: loopback carried %d bytes, and %d for plain Go", mode, byLoopback, all); mode == "dial" {
			assert.Less(t, byLoopback, all*3/4, "bytes go by shared memory")
		}
	}
}
