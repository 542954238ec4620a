package deployments

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/rdmanet"
)

const fixedPort = "127.0.0.1:8080"

func TestAListenerInAnotherNamespace(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		home, away := newNetwork(t), newNetwork(t)
		socket, handed := away.listening(t, "127.0.0.1:8081")
		server, client := startWith(t, home, []*os.File{socket}, mode, patient), start(t, away, mode, patient)
		server.listen(Socket{Inherited: inherited})
		for _, address := range []string{
			handed,
			server.listen(Socket{Address: fixedPort, Namespace: away.file()}),
			server.listen(Socket{Address: "127.0.0.1:8082", Namespace: away.file(), Wrapper: embedding}),
		} {
			c := client.dial(Socket{Address: address})
			if mode == inDial && address != "127.0.0.1:8082" { // a wrapper takes no hint before its first Accept
				assert.Equal(t, linked, c.path().Name, "before it is busy")
			}
			c.requireLink()
		}
		assert.Empty(t, server.doors(), "in the process's own namespace")
	})
}

// Wrap cannot find this listener's socket, so its door is in the process's namespace.
func TestAHiddenListenerInAnotherNamespace(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		home, away := newNetwork(t), newNetwork(t)
		server, plain := start(t, home, mode), start(t, home)
		server.listen(Socket{Address: fixedPort, Namespace: away.file(), Wrapper: opaque})
		plain.listen(Socket{Address: fixedPort, Plain: true})
		same := Socket{Address: fixedPort, From: "127.0.0.1:5000"}
		c := start(t, away, mode).dial(same)
		start(t, home, mode).dial(same).requireTCP()
		assert.Equal(t, server.pid(), c.requireLink())
	})
}

func TestADialerInAnotherNamespace(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f, pods := newFolder(t), newCluster(t)
		pods.router.translate("prerouting", serviceRule)
		client := start(t, newNetwork(t), mode, f.setting())
		start(t, pods.client, mode).listen(Socket{Address: fixedPort})
		start(t, pods.server, mode, f.setting()).listen(Socket{Address: ":8080"})
		var streams []stream
		for _, address := range []string{fixedPort, serverAddress, serviceAddress} {
			c := client.dial(Socket{Address: address, Namespace: pods.client.file()})
			c.requireLink()
			streams = append(streams, c)
		}
		client.tell("Drain", true)
		for _, c := range streams {
			c.talkUntil("it had left shared memory", func(c Carried) bool { return c.OnMemory == 0 })
		}
		client.tell("Drain", false)
		for _, c := range streams {
			c.requireLink()
		}
	})
}

func TestTheSamePortsInTwoNamespaces(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		home, ours, theirs := newNetwork(t), newNetwork(t), newNetwork(t)
		server, client := start(t, home, mode), start(t, home, mode)
		server.listen(Socket{Address: fixedPort, Namespace: ours.file()})
		server.listen(Socket{Address: fixedPort, Namespace: theirs.file()})
		start(t, home).listen(Socket{Address: fixedPort, Plain: true})
		same := Socket{Address: fixedPort, From: "127.0.0.1:5000"}
		fast := client.dial(Socket{Address: fixedPort, From: same.From, Namespace: ours.file()})
		slow := client.dial(same)
		same.Plain = true
		start(t, theirs).dial(same).requireReasons(server, "", rdmanet.ReasonPlainPeer)
		slow.requireReasons(server, rdmanet.ReasonPlainPeer, "")
		fast.requireLink()
		assert.Equal(t, linked, server.look().Accepted[0].Name)
		slow.close()
		fast.requireLink()
	})
}

func TestANamespaceThatMayNotBeEntered(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		home, away := newNetwork(t), newNetwork(t)
		socket, address := away.listening(t, fixedPort)
		server := startWith(t, home, []*os.File{socket}, mode)
		server.tell("Become", alice)
		server.listen(Socket{Inherited: inherited})
		assert.Equal(t, []rdmanet.ReasonCode{rdmanet.ReasonNamespace}, server.look().ShutDoors)
		assert.Empty(t, server.doors())
		start(t, away, mode).dial(Socket{Address: address}).requireReasons(server, rdmanet.ReasonPlainPeer, rdmanet.ReasonNamespace)

		plain, client := start(t, away), start(t, home, mode)
		c := client.dial(Socket{Address: plain.listen(Socket{Address: anyPort, Plain: true}), Namespace: away.file()})
		client.tell("Become", alice)
		c.requireReasons(plain, rdmanet.ReasonNamespace, "")
	})
}
