package deployments

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/rdmanet"
)

const anyPort = "127.0.0.1:0"

// fewSessions is what two processes may have, whatever the number of their connections. Each
// can have called the other, and an invitation to use a session can come too late.
const fewSessions = 3

var reusePort = []Option{{unix.SOL_SOCKET, unix.SO_REUSEPORT, 1}}

func TestThreeProcessesShareAPort(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		address, servers := anyPort, map[int]*process{}
		for range 3 {
			server := start(t, nil, mode)
			address, servers[server.pid()] = server.listen(Socket{Address: address, Options: reusePort}), server
		}
		client := start(t, nil, mode)
		before, served, total := client.sockets(), map[int]int{}, 0
		for ; total < 36 || len(served) < len(servers); total++ {
			served[client.dial(Socket{Address: address}).requireLink()]++
		}
		eventually(t, func(t *assert.CollectT) {
			assert.LessOrEqual(t, client.sockets()-client.statusSockets()-before-total, fewSessions*len(servers))
			assert.Empty(t, client.doors())
		})
		var shut []rdmanet.ReasonCode
		for pid, server := range servers {
			state := server.look()
			shut = append(shut, state.ShutDoors...)
			assert.Len(t, state.Accepted, served[pid])
			for _, path := range state.Accepted {
				assert.Equal(t, linked, path.Name)
			}
		}
		assert.Equal(t, []rdmanet.ReasonCode{rdmanet.ReasonSharedPort, rdmanet.ReasonSharedPort}, shut)
	})
}

func TestASuccessorTakesOverASocket(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		socket, address := (*network)(nil).listening(t, anyPort)
		old, successor := startWith(t, nil, []*os.File{socket}, mode), startWith(t, nil, []*os.File{socket}, mode)
		client := start(t, nil, mode)
		old.listen(Socket{Inherited: inherited})
		first := client.dial(Socket{Address: address})
		require.Equal(t, old.pid(), first.requireLink())

		successor.listen(Socket{Inherited: inherited})
		var during stream
		for server := old.pid(); server != successor.pid(); server = during.requireLink() {
			during = client.dial(Socket{Address: address})
		}

		old.tell("Unlisten", None{})
		assert.Equal(t, successor.pid(), client.dial(Socket{Address: address}).requireLink())
		assert.Equal(t, old.pid(), first.requireLink())

		old.kill()
		assert.Equal(t, successor.pid(), client.dial(Socket{Address: address}).requireLink())
		assert.Equal(t, successor.pid(), during.requireLink())
		eventually(t, func(t *assert.CollectT) {
			assert.Empty(t, successor.look().ShutDoors)
			assert.Len(t, successor.doors(), 1)
		})
	})
}

func TestAStoppedSiblingHoldsTheDoor(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		socket, address := (*network)(nil).listening(t, anyPort)
		stopped, running := startWith(t, nil, []*os.File{socket}, mode), startWith(t, nil, []*os.File{socket}, mode)
		stopped.listen(Socket{Inherited: inherited})
		running.listen(Socket{Inherited: inherited})
		require.NoError(t, stopped.cmd.Process.Signal(unix.SIGSTOP))
		require.NoError(t, unix.Waitid(unix.P_PID, stopped.pid(), new(unix.Siginfo), unix.WSTOPPED, nil))
		client := start(t, nil, mode)
		c := client.dial(Socket{Address: address})
		assert.Equal(t, running.pid(), c.requireLink())

		// It now finds calls for a connection that it has never had.
		require.NoError(t, stopped.cmd.Process.Signal(unix.SIGCONT))
		client.dial(Socket{Address: address}).requireLink()
		assert.Equal(t, running.pid(), c.requireLink())
	})
}

func TestSocketOptions(t *testing.T) {
	deferred := Option{unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, 60}
	serverFastOpen := Option{unix.IPPROTO_TCP, unix.TCP_FASTOPEN, 16}
	clientFastOpen := Option{unix.IPPROTO_TCP, unix.TCP_FASTOPEN_CONNECT, 1}
	inBothModes(t, func(t *testing.T, mode string) {
		for name, o := range map[string]struct {
			listener, dialer []Option
			wrapper          Wrapper
			bind             bool
		}{
			"deferred accept":                  {listener: []Option{deferred}},
			"deferred accept behind a wrapper": {listener: []Option{deferred}, wrapper: embedding},
			"fast open at the server":          {listener: []Option{serverFastOpen}},
			"fast open at the client":          {dialer: []Option{clientFastOpen}},
			"fast open at both":                {listener: []Option{serverFastOpen}, dialer: []Option{clientFastOpen}},
			"fast open behind a wrapper":       {listener: []Option{serverFastOpen}, dialer: []Option{clientFastOpen}, wrapper: embedding},
			"a bind in Control":                {bind: true},
		} {
			t.Run(name, func(t *testing.T) {
				n := newNetwork(t)
				n.set("ipv4/tcp_fastopen", "3")
				server, client := start(t, n, mode, patient), start(t, n, mode, patient)
				address := server.listen(Socket{Address: anyPort, Options: o.listener, Wrapper: o.wrapper})
				for i := range 3 { // only the later ones have a cookie for fast open
					s := Socket{Address: address, Options: o.dialer}
					if o.bind {
						s.BindPort = 5000 + i
					}
					client.dial(s).requireLink()
				}
			})
		}
	})
}
