package lab_test

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

func TestCleanupEndsTheProcessAndItsChildren(t *testing.T) {
	var child string
	s := observe(t, func(t testing.TB) {
		child = lab.Loopback().Exec(t, lab.Options{}, "sh", "-c", "sleep 60 & echo $!; wait").Line(t)
	})
	require.False(t, s.failed, s.log.String())
	assert.Eventually(t, func() bool {
		stat, err := os.ReadFile("/proc/" + child + "/stat")
		return err != nil || strings.Contains(string(stat), ") Z ")
	}, 10*time.Second, 10*time.Millisecond)
}

func TestRunNeedsSuccess(t *testing.T) {
	assert.Equal(t, "a\nb", lab.Loopback().Run(t, "echo a; echo b"))
	s := observe(t, func(t testing.TB) { lab.Loopback().Run(t, "echo $((6 * 7)) >&2; exit 3") })
	assert.True(t, s.failed)
	assert.Contains(t, s.log.String(), "\n42\n")
}

func TestRDMASignalReachesThePeer(t *testing.T) {
	_, peer := lab.RDMAHosts(t)
	p := peer.Exec(t, lab.Options{}, "sleep", "600")
	p.Signal(syscall.SIGTERM)
	assert.Equal(t, &lab.ExitError{Code: -1, Signal: syscall.SIGTERM}, p.Wait(t))
}

func TestRDMAUserAndMemlockApply(t *testing.T) {
	_, peer := lab.Guests(t)
	const nobody = 65534
	assert.Equal(t, fmt.Sprint(nobody), peer.Start(t, "uid", lab.Options{User: nobody}).Line(t))

	// A limit that no registration fits in binds root as well.
	for _, user := range []int{0, nobody} {
		p := peer.Exec(t, lab.Options{User: user, Memlock: 4096}, "ibv_rc_pingpong", "-s", "65536")
		require.Error(t, p.Wait(t))
		assert.Contains(t, p.Stderr(), "Couldn't register MR")
	}
}
