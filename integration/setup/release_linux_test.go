package setup

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// These tests play a process of protocol version 1, byte for byte. Its messages are
//
//	"RDMN" (4 bytes), version (1), kind (1), zeros (2), ring size (4), zeros (4), body
const (
	oldSize     = 96
	oldAnnounce = 1
	oldDecline  = 3
)

func oldMessage(kind byte, ring uint32, body []byte) []byte {
	b := make([]byte, oldSize)
	copy(b, []byte{'R', 'D', 'M', 'N', 1, kind})
	binary.BigEndian.PutUint32(b[8:], ring)
	copy(b[16:], body)
	return b
}

func doorOf(l net.Addr) string {
	a := sock.AddrPort(l)
	return fmt.Sprintf("@rdmanet/%v/%d", a.Addr(), a.Port())
}

// dialDoor returns a socket at the listener's door for shared memory.
func (r *rig) dialDoor() net.Conn {
	c := r.keep(net.Dial("unix", doorOf(r.listener.Addr())))
	require.NoError(r.t, c.SetDeadline(time.Now().Add(testnet.Patience)))
	return c
}

func TestServerOfVersion1GetsPlainTCP(t *testing.T) {
	r := shmRig(t)
	l := testnet.Plain().Listener(t)
	door, err := net.Listen("unix", doorOf(l.Addr()))
	require.NoError(t, err)
	var server tasks.Group
	defer server.Wait()
	defer door.Close()
	server.Go(func() {
		for c, err := door.Accept(); err == nil; c, err = door.Accept() {
			first := make([]byte, oldSize)
			_, err := io.ReadFull(c, first)
			assert.NoError(t, err)
			assert.Equal(t, "RDMN", string(first[:4]))
			assert.NotEqual(t, byte(1), first[4])
			assert.NotEqual(t, byte(oldDecline), first[5])
			_, _ = c.Write(oldMessage(oldDecline, 0, []byte("\x07version")))
			_ = c.Close()
		}
	})
	for _, r.client.settings.AwaitSetup = range []bool{true, false, true} {
		c := r.dial(l.Addr().String())
		assert.Equal(t, rdmanet.ReasonVersion, rdmanet.Inspect(c).Code)
		requireExchange(t, c, r.keep(l.Accept()))
	}
}

func TestClientOfVersion1GetsPlainTCP(t *testing.T) {
	r := shmRig(t)
	r.listen()
	var ends []byte
	for _, port := range []uint16{40000, sock.AddrPort(r.listener.Addr()).Port()} {
		ends = binary.BigEndian.AppendUint16(append(ends, net.IPv4(127, 0, 0, 1)...), port)
	}
	door := r.dialDoor()
	_, err := door.Write(oldMessage(oldAnnounce, 512<<10, ends))
	require.NoError(t, err)
	reply, err := io.ReadAll(door)
	require.NoError(t, err)
	require.Len(t, reply, oldSize)
	assert.Equal(t, "RDMN", string(reply[:4]))
	assert.EqualValues(t, oldDecline, reply[5])
	assert.Equal(t, "\x07version", string(reply[16:24]))

	_, server := r.requireWorks(r.dialPlain())
	assert.Equal(t, rdmanet.TCP, server.Transport)
}
