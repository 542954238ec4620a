package leak

import (
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const size = 64 << 10

func mapping(t *testing.T, fd, flags int) (mem []byte, release func()) {
	mem, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags)
	require.NoError(t, err)
	return mem, func() { assert.NoError(t, unix.Munmap(mem)) }
}

func TestEachKindOfLeakIsNamedUntilReleased(t *testing.T) {
	for want, take := range map[string]func(*testing.T) (release func()){
		"unexpected goroutines": func(*testing.T) func() {
			stop := make(chan struct{})
			go func() { <-stop }()
			return func() { close(stop) }
		},
		"descriptor of socket": func(t *testing.T) func() {
			l, err := net.Listen("tcp", "127.0.0.1:0")
			require.NoError(t, err)
			return func() { assert.NoError(t, l.Close()) }
		},
		"KiB mapped from /memfd:ring (deleted): 64 more": func(t *testing.T) func() {
			fd, err := unix.MemfdCreate("ring", 0)
			require.NoError(t, err)
			defer unix.Close(fd)
			_, release := mapping(t, fd, unix.MAP_SHARED)
			return release
		},
		"KiB mapped from /dev/zero (deleted): 64 more": func(t *testing.T) func() {
			_, release := mapping(t, -1, unix.MAP_SHARED|unix.MAP_ANON)
			return release
		},
		"MADV_DONTFORK: 64 more": func(t *testing.T) func() {
			mem, release := mapping(t, -1, unix.MAP_PRIVATE|unix.MAP_ANON)
			require.NoError(t, unix.Madvise(mem, unix.MADV_DONTFORK))
			return release
		},
	} {
		t.Run(want, func(t *testing.T) {
			before, err := note()
			require.NoError(t, err)
			release := take(t)
			require.ErrorContains(t, before.await(0), want)
			time.AfterFunc(20*time.Millisecond, release)
			require.NoError(t, before.await(time.Minute))
		})
	}
}

func TestPipesPooledBySpliceAreNoLeak(t *testing.T) {
	Check(t)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	client, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	require.NoError(t, client.Close())
	server, err := l.Accept()
	require.NoError(t, err)
	defer server.Close()
	file, err := os.Create(t.TempDir() + "/copy")
	require.NoError(t, err)
	defer file.Close()
	_, err = file.ReadFrom(server)
	require.NoError(t, err)
}

func TestOnlyADevicesFirstDescriptorsAreExcused(t *testing.T) {
	const device = uverbsDevice + "0"
	held := inventory{}
	held.addDescriptors([]string{device, uverbsEvents, device, uverbsEvents, uverbsEvents})
	held.addPinned("VmLck:\t 4 kB\nVmPin:\t 128 kB\n")
	assert.Equal(t, inventory{
		"descriptor of " + device:       1,
		"descriptor of " + uverbsEvents: 2,
		"KiB pinned":                    128,
	}, held)
}
