package provider

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/tasks"
)

// fetch carries out a request whose result goes to the start of e.out.
func (e *end) fetch(s rc.Send, keys rc.Keys, size int) ([]byte, error) {
	s.Signal, s.ID, s.Data, s.Key = true, 1<<17-1, e.out[:size], e.keys.Local
	s.Remote, s.RemoteKey = keys.Addr, keys.Remote
	if err := e.PostSends([]rc.Send{s}); err != nil {
		return nil, err
	}
	c, err := e.next()
	if err == nil && c != (rc.Completion{Event: rc.Sent, ID: s.ID}) {
		err = assert.AnError
	}
	return s.Data, err
}

func TestRDMAReadsAndAtomicsWorkBothWays(t *testing.T) {
	p, addr := newProvider(t)
	client, server := connect(t, p, listen(t, p, at(addr), false, rc.Options{}), at(addr))
	for _, pair := range [][2]*end{{client, server}, {server, client}} {
		user, owner := pair[0], pair[1]
		text := owner.in[13:][:9000]
		copy(text, payload{Seed: 3, Size: len(text)}.Bytes())
		keys, err := owner.Register(text, rc.RemoteRead)
		require.NoError(t, err)
		got, err := user.fetch(rc.Send{Op: rc.OpRead}, keys, len(text))
		require.NoError(t, err)
		assert.Equal(t, text, got)
		if !owner.limits.Atomics {
			continue
		}

		word := owner.in[8:16]
		binary.NativeEndian.PutUint64(word, 1<<40)
		keys, err = owner.Register(word, rc.RemoteAtomic)
		require.NoError(t, err)
		for _, step := range []struct {
			send rc.Send
			old  uint64
		}{
			{rc.Send{Op: rc.OpFetchAdd, Operand: 5}, 1 << 40},
			{rc.Send{Op: rc.OpCompareSwap, Compare: 1, Operand: 2}, 1<<40 + 5},
			{rc.Send{Op: rc.OpCompareSwap, Compare: 1<<40 + 5, Operand: 9}, 1<<40 + 5},
			{rc.Send{Op: rc.OpFetchAdd}, 9},
		} {
			got, err := user.fetch(step.send, keys, 8)
			require.NoError(t, err)
			assert.Equal(t, step.old, binary.NativeEndian.Uint64(got))
		}
	}
}

func TestRDMADeregisterRevokesTheKey(t *testing.T) {
	p, addr := newProvider(t)
	client, server := connect(t, p, listen(t, p, at(addr), false, rc.Options{}), at(addr))
	keys, err := server.Register(server.in, rc.RemoteRead)
	require.NoError(t, err)
	server.Deregister(keys)
	_, err = client.fetch(rc.Send{Op: rc.OpRead}, keys, 8)
	requireCode(t, reason.PathFailed, err)
}

func TestRDMARegistersDuringDestroy(t *testing.T) {
	p, addr := newProvider(t)
	client, server := connect(t, p, listen(t, p, at(addr), false, rc.Options{}), at(addr))
	var registering tasks.Group
	registering.Go(func() {
		for {
			keys, err := server.Register(client.in[:100], rc.RemoteRead)
			if err != nil {
				return
			}
			server.Deregister(keys)
		}
	})
	server.close()
	registering.Wait()
	server.Deregister(server.keys)
}
