package deployments

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/rdmanet"
)

// The plain end checks every byte. The other's tries end once the stream rests, or is closed.
func TestAPlainPeerCostsNothingThatLasts(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		for name, c := range map[string]struct{ plainServer, inPods bool }{
			"server": {plainServer: true}, "client": {}, "server's pod": {true, true}, "client's pod": {inPods: true},
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				f, pods, address := newFolder(t), cluster{}, anyPort
				if c.inPods {
					pods, address = newCluster(t), serverAddress
				}
				server, client := pods.start(t, mode, f.setting())
				s := Socket{Address: server.listen(Socket{Address: address, Plain: c.plainServer}), Plain: !c.plainServer}
				ours, reasons := server, [2]rdmanet.ReasonCode{1: rdmanet.ReasonPlainPeer}
				if c.plainServer {
					ours, reasons = client, [2]rdmanet.ReasonCode{0: rdmanet.ReasonPlainPeer}
				}
				if c.inPods {
					reasons = [2]rdmanet.ReasonCode{}
				}
				sockets, goroutines, doors := ours.sockets(), ours.look().Goroutines, f.names()
				requireOnly := func(streams int) {
					t.Helper()
					eventually(t, func(t *assert.CollectT) {
						forStatus := 0 // a server has had it since it began to listen
						if ours == client {
							forStatus = client.statusSockets()
							assert.Equal(t, streams, forStatus)
						}
						assert.Equal(t, sockets+streams+forStatus, ours.sockets())
						assert.Equal(t, doors, f.names())
						if ours == server {
							assert.LessOrEqual(t, ours.look().Goroutines, goroutines+streams)
						} else {
							// A process with a connection also has the goroutine that leads out of synctest bubbles.
							assert.LessOrEqual(t, ours.look().Goroutines, goroutines+forStatus+min(streams, 1))
						}
					})
				}
				resting, closed := client.dial(s), client.dial(s)
				closed.requireReasons(server, reasons[0], reasons[1])
				resting.talk()
				closed.close()
				requireOnly(1)
				resting.close()
				requireOnly(0)
			})
		}
	})
}
