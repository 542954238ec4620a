package production

import (
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

// limitFiles is the command that sets RLIMIT_NOFILE.
func limitFiles(arg string) string {
	n, err := strconv.ParseUint(arg, 10, 64)
	return outcome(errors.Join(err, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: n, Max: n})))
}

// inherited is the command that starts a child, and lists its descriptors of the
// kinds that the library opens.
func inherited(string) string {
	list, err := exec.Command("ls", "-l", "/proc/self/fd/").Output()
	if err != nil {
		return outcome(err)
	}
	return fmt.Sprintf("%q", regexp.MustCompile(`\d+ -> .*(socket:|memfd:|anon_inode:|infiniband).*`).FindAll(list, -1))
}

func TestHalfOfTheDescriptorsAreLeftToTCP(t *testing.T) {
	// At two descriptors each, these connections would not fit.
	const limit, n = 128, 70
	for i, side := range []string{"client", "server"} {
		t.Run(side, func(t *testing.T) {
			server, address := startEcho(t, lab.Loopback(), lab.Options{Env: patient})
			client := startCrowd(t, lab.Loopback(), address, lab.Options{Env: append([]string{"RDMANET_TRANSPORTS=tcp,shm"}, patient...)})
			require.Equal(t, "ok", ask(t, []*lab.Process{client, server}[i], fmt.Sprint("files ", limit)))
			require.Equal(t, "ok", ask(t, client, fmt.Sprint("dial ", n)))
			require.Equal(t, "ok", ask(t, client, "echo 5000"))

			fast := count(t, client, "shm")
			assert.InDelta(t, limit/4, fast, 8)
			assert.Equal(t, n-fast, count(t, client, "busy"), ask(t, client, "kinds"))
		})
	}
}

func TestChildInheritsNoDescriptor(t *testing.T) {
	childInheritsNoDescriptor(t, lab.Loopback(), lab.Loopback(), "shm")
}

func TestRDMAChildInheritsNoDescriptor(t *testing.T) {
	here, peer := lab.RDMAHosts(t)
	childInheritsNoDescriptor(t, here, peer, "rdma")
}

func childInheritsNoDescriptor(t *testing.T, here, peer lab.Host, transport string) {
	o := lab.Options{Env: append([]string{"RDMANET_TRANSPORTS=tcp," + transport}, patient...)}
	server, address := startEcho(t, peer, o)
	client := startCrowd(t, here, address, o)
	require.Equal(t, "ok", ask(t, client, "dial 2"))
	require.Equal(t, "ok", ask(t, client, "echo 100"))
	require.Equal(t, 2, count(t, client, transport))
	assert.Equal(t, "[]", ask(t, client, "inherited"))
	assert.Equal(t, "[]", ask(t, server, "inherited"))

	require.Equal(t, "ok", ask(t, client, "echo 50000"), "after a fork")
	assert.Equal(t, "map[]", ask(t, client, "moves"))
}
