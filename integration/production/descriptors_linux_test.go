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

// clientsTaken returns how many clients a server with few descriptors serves at once, and
// how many of them are on shared memory.
func clientsTaken(t *testing.T, transports string, limit int) (all, fast int) {
	o := lab.Options{Env: append([]string{"RDMANET_TRANSPORTS=" + transports}, patient...)}
	server, address := startEcho(t, lab.Loopback(), o)
	require.Equal(t, "ok", ask(t, server, fmt.Sprint("files ", limit)))
	client := startCrowd(t, lab.Loopback(), address, o)
	client.Send(t, fmt.Sprint("dial ", limit))
	await(t, server, "full", "true")
	all = number(t, server, "served")
	_, err := fmt.Sscan(ask(t, server, "open"), &fast)
	require.NoError(t, err)
	client.Kill()
	server.Kill()
	return all, fast
}

func TestAServerWithFewDescriptorsTakesAsManyClientsAsOnTCP(t *testing.T) {
	const limit = 256
	onTCP, _ := clientsTaken(t, "tcp", limit)
	all, fast := clientsTaken(t, "tcp,shm", limit)
	t.Logf("with %d descriptors: %d clients on TCP, and %d, of which %d are on shared memory", limit, onTCP, all, fast)
	assert.GreaterOrEqual(t, 100*all, 95*onTCP)
	assert.GreaterOrEqual(t, 100*fast, 95*all)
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
