package provider

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/testkit/lab"
)

// withoutDeviceFiles runs f while this process's descriptors of RDMA devices
// stand for a file that takes no command.
func withoutDeviceFiles(t *testing.T, f func()) {
	t.Helper()
	null, err := os.Open(os.DevNull)
	require.NoError(t, err)
	defer null.Close()
	links, err := filepath.Glob("/proc/self/fd/*")
	require.NoError(t, err)
	var devices []int
	for _, link := range links {
		if target, _ := os.Readlink(link); strings.HasPrefix(target, "/dev/infiniband/uverbs") {
			fd, err := strconv.Atoi(filepath.Base(link))
			require.NoError(t, err)
			devices = append(devices, fd)
		}
	}
	require.NotEmpty(t, devices)
	for _, fd := range devices {
		saved, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		require.NoError(t, err)
		defer func() { assert.NoError(t, unix.Dup3(saved, fd, unix.O_CLOEXEC)); _ = unix.Close(saved) }()
		require.NoError(t, unix.Dup3(int(null.Fd()), fd, unix.O_CLOEXEC))
	}
	f()
}

// Soft-RoCE arms a queue with a system call, which can be made to fail. Cards
// write to a doorbell.
func TestRDMAFailureToArmFailsTheQueueAndNotTheDevice(t *testing.T) {
	lab.Guests(t)
	p, addr := newProvider(t)
	l := listen(t, p, at(addr), false, rc.Options{})
	client, server := connect(t, p, l, at(addr))
	slot := client.slot()

	// A completion uses up the notification, and a poller keeps the queue unarmed.
	client.Polling(true)
	require.NoError(t, client.PostSends([]rc.Send{client.write(nil)}))
	for _, e := range []*end{client, server} {
		_, err := e.next()
		require.NoError(t, err)
	}
	require.Eventually(t, func() bool { return !slot.State().Armed }, patience, time.Millisecond)
	withoutDeviceFiles(t, func() {
		client.Polling(false)
		for _, e := range []*end{client, server} {
			_, err := e.next()
			requireCode(t, reason.PathFailed, err)
			require.ErrorContains(t, err, "asking for a notification")
		}
	})

	fresh, _ := connect(t, p, l, at(addr))
	assert.NotSame(t, slot.Queue(), fresh.slot().Queue())
}
