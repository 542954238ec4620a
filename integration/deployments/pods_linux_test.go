package deployments

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/rdmanet"
)

const alice, bob = 54321, 54322

func (c cluster) start(t *testing.T, env ...string) (server, client *process) {
	return start(t, c.server, env...), start(t, c.client, env...)
}

func TestPods(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFolder(t)
		server, client := newCluster(t).start(t, mode, f.setting(), patient)
		for _, a := range []struct{ bound, dialed string }{
			{":8080", serverAddress},
			{"10.2.0.2:8081", "10.2.0.2:8081"},
			{":8082", "[fd00:2::2]:8082"},
			{"[fd00:2::2]:8083", "[fd00:2::2]:8083"},
		} {
			server.listen(Socket{Address: a.bound})
			c := client.dial(Socket{Address: a.dialed})
			if mode == inDial {
				assert.Equal(t, linked, c.path().Name, "before it is busy")
			}
			c.requireLink()
			eventually(t, func(t *assert.CollectT) { assert.Empty(t, client.doors()) })
			server.tell("Unlisten", None{})
			eventually(t, func(t *assert.CollectT) { assert.Empty(t, f.names()) })
			c.requireLink()
		}
	})
}

func TestAService(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f, pods := newFolder(t), newCluster(t)
		pods.router.translate("prerouting", serviceRule)
		server, client := pods.start(t, mode, f.setting())
		server.listen(Socket{Address: ":8080"})
		listeners, before := f.names(), []int{client.sockets(), server.sockets()}
		const streams = 12
		for range streams {
			client.dial(Socket{Address: serviceAddress}).requireLink()
		}
		eventually(t, func(t *assert.CollectT) {
			assert.LessOrEqual(t, client.sockets()-client.statusSockets()-before[0]-streams, fewSessions)
			assert.LessOrEqual(t, server.sockets()-before[1]-streams, fewSessions)
			assert.Equal(t, listeners, f.names())
		})
	})
}

// A network policy lets only the server's port through, and so no connection to a door's witness.
func TestPodsBehindAFirewall(t *testing.T) {
	t.Parallel()
	for _, verdict := range []string{"drop", "reject"} {
		f, pods := newFolder(t), newCluster(t)
		pods.router.translate("prerouting", serviceRule)
		pods.router.run("table ip firewall { chain pods { type filter hook forward priority 0; "+
			"ct state established accept; tcp dport 8080 accept; "+verdict+"; }; }", "nft", "-f", "-")
		server, client := pods.start(t, f.setting())
		server.listen(Socket{Address: ":8080"})
		client.dial(Socket{Address: serverAddress}).requireLink()
		client.dial(Socket{Address: serviceAddress}).requireLink()
	}
}

func TestTranslationWithinANamespace(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		n := newCluster(t).server
		n.translate("output", serviceRule)
		n.translate("output", "ip daddr 127.0.0.1 tcp dport 81 redirect to :8080")
		n.translate("output", "ip daddr 10.96.0.2 tcp dport 82 redirect to :8080")
		server, client := start(t, n, mode), start(t, n, mode)
		server.listen(Socket{Address: ":8080"})
		for _, address := range []string{serviceAddress, "127.0.0.1:81", "10.96.0.2:82"} {
			t.Log(address)
			client.dial(Socket{Address: address}).requireLink()
		}
	})
}

func TestOnlyTheSourceIsTranslated(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f, pods := newFolder(t), newCluster(t)
		pods.router.translate("postrouting", "masquerade")
		server, client := pods.start(t, mode, f.setting())
		server.listen(Socket{Address: ":8080"})
		client.dial(Socket{Address: serverAddress}).requireReasons(server, rdmanet.ReasonNotSeen, "")
	})
}

// Neither end can find a door for the other, which is all that it knows of a plain peer too.
func TestWhatStaysOnTCP(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f, pods := newFolder(t), newCluster(t)
		pods.router.translate("prerouting", serviceRule)
		pods.router.translate("postrouting", "masquerade")
		start(t, pods.router).tell("Proxy", Socket{From: "10.1.0.1:80", Address: serverAddress})
		server, client := pods.start(t, mode, f.setting())
		server.listen(Socket{Address: ":8080"})
		for _, address := range []string{serviceAddress, "10.1.0.1:80"} {
			client.dial(Socket{Address: address}).requireReasons(server, rdmanet.ReasonDisabled, rdmanet.ReasonDisabled)
		}

		start(t, pods.server).tell("Proxy", Socket{From: "127.0.0.1:80", Address: "127.0.0.1:8080"})
		neighbour := start(t, pods.server, mode, f.setting())
		neighbour.dial(Socket{Address: "127.0.0.1:80"}).requireReasons(server, rdmanet.ReasonPlainPeer, rdmanet.ReasonPlainPeer)
	})
}

func TestPodsOfDifferentUsers(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f, pods := newFolder(t), newCluster(t)
		pods.router.translate("prerouting", serviceRule)
		dead := start(t, pods.server, mode, f.setting()) // no other user may remove the door that it leaves
		dead.listen(Socket{Address: serverAddress})
		dead.kill()
		server, client := pods.start(t, mode, f.setting(), patient)
		server.tell("Become", alice)
		client.tell("Become", bob)
		server.listen(Socket{Address: serverAddress})
		require.Len(t, f.names(), 2)
		for range 10 {
			c := client.dial(Socket{Address: serverAddress})
			if mode == inDial {
				assert.Equal(t, linked, c.path().Name, "before it is busy")
			}
			c.requireLink()
		}
		client.dial(Socket{Address: serviceAddress}).requireLink()
	})
}

func TestALongFolder(t *testing.T) {
	t.Parallel()
	f, pods := folder(filepath.Join(t.TempDir(), strings.Repeat(strings.Repeat("long", 50)+"/", 5))), newCluster(t)
	require.NoError(t, os.MkdirAll(string(f), 0o700))
	pods.router.translate("prerouting", serviceRule)
	server, client := pods.start(t, f.setting())
	server.listen(Socket{Address: ":8080"})
	client.dial(Socket{Address: serverAddress}).requireLink()
	client.dial(Socket{Address: serviceAddress}).requireLink()
}

func TestAFolderThatCannotBeUsedYet(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		for _, name := range []string{"missing", "read-only"} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				f := folder(filepath.Join(string(newFolder(t)), "doors"))
				server, client := newCluster(t).start(t, mode, f.setting())
				server.tell("Become", alice)
				client.tell("Become", bob)
				if name == "read-only" {
					require.NoError(t, os.Mkdir(string(f), 0o755))
				}
				server.listen(Socket{Address: ":8080"})
				assert.Equal(t, []rdmanet.ReasonCode{rdmanet.ReasonDoorDir}, server.look().ShutDoors)
				client.dial(Socket{Address: serverAddress}).requireReasons(server, rdmanet.ReasonDoorDir, rdmanet.ReasonDoorDir)

				require.NoError(t, os.MkdirAll(string(f), 0o755))
				require.NoError(t, os.Chmod(string(f), 0o777|os.ModeSticky))
				eventually(t, func(t *assert.CollectT) { assert.Empty(t, server.look().ShutDoors) })
				client.dial(Socket{Address: serverAddress}).requireLink()
			})
		}
	})
}

func TestStaleDoorsAreCleared(t *testing.T) {
	t.Parallel()
	f, pods := newFolder(t), newCluster(t)
	other := filepath.Join(string(f), "rdmanet_notes")
	require.NoError(t, os.WriteFile(other, nil, 0o600))
	living := start(t, pods.server, f.setting())
	living.listen(Socket{Address: "10.2.0.2:9000"})
	kept := f.names()
	leaveDoor := func() {
		dead := start(t, pods.server, f.setting())
		dead.listen(Socket{Address: serverAddress})
		dead.kill()
		require.Len(t, f.names(), len(kept)+1)
	}

	leaveDoor()
	next := start(t, pods.client, f.setting())
	next.listen(Socket{Address: ":9001"})
	next.tell("Unlisten", None{})
	assert.Equal(t, kept, f.names(), "by the next listener")

	leaveDoor()
	start(t, pods.server).listen(Socket{Address: serverAddress, Plain: true})
	next.dial(Socket{Address: serverAddress})
	assert.Equal(t, kept, f.names(), "by a dial to the address")
}

func TestDrainAndResumeAfterTheAcceptorsCall(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		for _, side := range []string{"dialer", "acceptor"} {
			t.Run(side, func(t *testing.T) {
				t.Parallel()
				f, pods := newFolder(t), newCluster(t)
				pods.router.translate("prerouting", serviceRule)
				server, client := pods.start(t, mode, f.setting())
				server.listen(Socket{Address: ":8080"})
				c := client.dial(Socket{Address: serviceAddress})
				c.requireLink()
				drained := map[string]*process{"dialer": client, "acceptor": server}[side]
				drained.tell("Drain", true)
				c.talkUntil("it had left shared memory", func(c Carried) bool { return c.OnMemory == 0 })
				c.requireReasons(server, rdmanet.ReasonDrained, rdmanet.ReasonDrained)
				drained.tell("Drain", false)
				c.requireLink()
			})
		}
	})
}
