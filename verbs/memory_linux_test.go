//go:build amd64 || arm64

package verbs_test

import (
	"encoding/binary"
	"errors"
	"os"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/verbs"
)

const fourGiB = 1 << 32

// memoryFile returns a sparse file in memory.
func memoryFile(b *bench, size int64) *os.File {
	fd, err := unix.MemfdCreate("verbs-test", unix.MFD_CLOEXEC)
	f := keep(os.NewFile(uintptr(fd), "memory file"), err)(b)
	require.NoError(b.t, f.Truncate(size))
	return f
}

func TestRDMAPeerWritesToAMappedFile(t *testing.T) {
	b := newBench(t)
	client, server := b.link(b.group(verbs.GroupConfig{}))
	f := memoryFile(b, fourGiB+2*half)
	region := keep(server.Domain().MapFile(f, fourGiB, 2*half, allAccess))(b)
	client.post(client.aim(verbs.OpWrite, client.mem[:copy(client.mem, seeded(2, half))], region, 3))
	client.expect(verbs.CompletedWrite)
	require.NoError(t, region.Close())
	got := make([]byte, half)
	_, err := f.ReadAt(got, fourGiB+3)
	require.NoError(t, err)
	assert.Equal(t, seeded(2, half), got)
}

// aliasedMemory returns 4 GiB in which a few pages repeat, and then pages of
// their own, so that it fits a small guest.
func aliasedMemory(b *bench) []byte {
	const piece = 16 << 20
	mem, err := unix.Mmap(-1, 0, fourGiB+piece, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(b.t, err)
	b.t.Cleanup(func() { assert.NoError(b.t, unix.Munmap(mem)) })
	f := memoryFile(b, 2*piece)
	for at := 0; at < len(mem); at += piece {
		_, err := unix.MmapPtr(int(f.Fd()), int64(at/fourGiB*piece), unsafe.Pointer(&mem[at]), piece,
			unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED|unix.MAP_POPULATE)
		require.NoError(b.t, err)
	}
	return mem
}

// TestRDMARegionOver4GiB works on both sides of the 4 GiB mark. Where the kernel
// refuses so large a region, it does that in the largest one that is allowed.
func TestRDMARegionOver4GiB(t *testing.T) {
	lab.Guests(t) // elsewhere the limit on locked memory is too low
	b := newBench(t)
	client, server := b.link(b.group(verbs.GroupConfig{}))
	mem, start := aliasedMemory(b), 0
	region, err := server.Domain().Register(mem, allAccess)
	if errors.Is(err, syscall.ENOMEM) {
		// A length that was cut to 32 bits would have been accepted.
		require.ErrorContains(t, err, "register it in pieces")
		t.Logf("only the last GiB is registered: %v", err)
		start = len(mem) - 1<<30
		region, err = server.Domain().Register(mem[start:], allAccess)
	}
	keep(region, err)(b)
	client.ctx, server.ctx = b.ctx(), b.ctx() // pinning took a while
	mark := fourGiB - uint64(start)

	across := client.mem[:copy(client.mem, seeded(3, half))]
	client.post(client.aim(verbs.OpWrite, across, region, mark-half/2))
	client.expect(verbs.CompletedWrite)
	assert.Equal(t, across, mem[fourGiB-half/2:][:half])

	end := len(mem) - half
	copy(mem[end:], seeded(4, half))
	client.post(client.aim(verbs.OpRead, client.mem[:half], region, uint64(end-start)))
	client.expect(verbs.CompletedRead)
	assert.Equal(t, seeded(4, half), client.mem[:half])

	add := client.aim(verbs.OpFetchAdd, client.mem[:8], region, mark+half)
	add.Operand = 77
	client.post(add)
	client.expect(verbs.CompletedFetchAdd)
	assert.EqualValues(t, 77, binary.NativeEndian.Uint64(mem[fourGiB+half:]))
	assert.Equal(t, make([]byte, 2*half), mem[:2*half], "no offset wrapped around")

	local := server.aim(verbs.OpWrite, mem[end:], client.region, half)
	local.Key = region.LocalKey()
	server.post(local)
	server.expect(verbs.CompletedWrite)
	assert.Equal(t, seeded(4, half), client.mem[half:])
}
