package deployments

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// twin is one of two clusters that have the same addresses and ports, and share a folder.
type twin struct {
	server, client *process
	plain          plainEnds
}

type plainEnds struct{ server, client bool }

func newTwin(t *testing.T, mode string, f folder, plain plainEnds) twin {
	server, client := newCluster(t).start(t, mode, f.setting())
	server.listen(Socket{Address: serverAddress, Plain: plain.server})
	return twin{server, client, plain}
}

func (w twin) socket(port int) Socket {
	return Socket{Address: serverAddress, From: fmt.Sprint("10.1.0.2:", port), Plain: w.plain.client}
}

// work keeps a stream busy. It must reach its own server, and get a link if both ends can.
func (w twin) work(c stream) {
	c.t.Helper()
	if w.plain == (plainEnds{}) {
		c.requireLink()
	} else {
		c.requireTCP()
	}
	assert.Equal(c.t, w.server.pid(), c.talk().Server)
}

func TestAnIdleTwin(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		for name, plain := range map[string][2]plainEnds{
			"none is plain":                 {},
			"the idle client is plain":      {{client: true}, {}},
			"the idle server is plain":      {{server: true}, {}},
			"the busy client is plain":      {{}, {client: true}},
			"the busy server is plain":      {{}, {server: true}},
			"only strangers have a library": {{client: true}, {server: true}},
		} {
			t.Run(name, func(t *testing.T) {
				f := newFolder(t)
				idle, busy := newTwin(t, mode, f, plain[0]), newTwin(t, mode, f, plain[1])
				for port := 5000; port < 5002; port++ {
					s := idle.socket(port)
					s.Silent = port == 5000
					waiting := idle.client.dial(s)
					busy.work(busy.client.dial(busy.socket(port)))
					if s.Silent {
						waiting.tell("Greet", waiting.ID)
					}
					idle.work(waiting)
				}
			})
		}
	})
}

func TestBusyTwins(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFolder(t)
		twins := [2]twin{newTwin(t, mode, f, plainEnds{}), newTwin(t, mode, f, plainEnds{})}
		for port := 5000; port < 5012; port++ {
			var streams [2]stream
			var errs [2]error
			var both sync.WaitGroup
			for i, w := range twins {
				both.Add(1)
				go func() {
					defer both.Done()
					streams[i].process = w.client
					errs[i] = w.client.try("Dial", w.socket(port), &streams[i].ID)
					for burst := 0; burst < 4 && errs[i] == nil; burst++ {
						errs[i] = w.client.try("Talk", Burst{ID: streams[i].ID, Seed: uint64(port<<8 + i<<4 + burst)}, new(Carried))
					}
				}()
			}
			both.Wait()
			for i, w := range twins {
				require.NoError(t, errs[i])
				w.work(streams[i])
			}
		}
	})
}

// Their streams have carried the same number of bytes whenever they rest.
func TestTwinsInStep(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFolder(t)
		twins := [2]twin{newTwin(t, mode, f, plainEnds{client: true}), newTwin(t, mode, f, plainEnds{server: true})}
		var streams [2]stream
		for i, w := range twins {
			streams[i] = w.client.dial(w.socket(5000))
		}
		for burst := range 6 {
			for i, c := range streams {
				var carried Carried
				c.call("Talk", Burst{ID: c.ID, Seed: uint64(burst<<1 + i), Size: 100}, &carried)
				require.Equal(t, twins[i].server.pid(), carried.Server)
				require.Zero(t, carried.OnMemory)
			}
			time.Sleep(50 * time.Millisecond)
		}
	})
}
