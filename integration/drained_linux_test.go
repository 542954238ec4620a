package integration

import (
	"fmt"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

func TestExitAfterADrain(t *testing.T) { exitAfterADrain(t, loopbackRoute(testnet.SharedMemory(t))) }

func TestRDMAExitAfterADrain(t *testing.T) { exitAfterADrain(t, rdmaRoute(t)) }

// The writer drains, writes, closes and exits while the reader's process is
// stopped. It writes more than the reader's kernel takes, so its own holds the rest.
func exitAfterADrain(t *testing.T, r route) {
	for name, c := range map[string]struct {
		before    int  // bytes written ahead of the drain
		followed  bool // the reader is stopped only after it has moved too
		unreadTCP bool // and has written on the lifeline
	}{
		"stopped from the start": {},
		"with a loaded ring":     {before: 20*kib + 1},
		"stopped after the move": {before: 20*kib + 3, followed: true},
		"with input left on TCP": {before: 20*kib + 5, followed: true, unreadTCP: true},
	} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			tell := func(p *lab.Process, command ...any) {
				t.Helper()
				p.Send(t, fmt.Sprint(command...))
				require.Equal(t, "ok", p.Line(t), command)
			}
			// With one processor, the exit comes before any work that Close leaves to a goroutine.
			env := []string{"GOMAXPROCS=1", "RDMANET_RING_SIZE=512K"}
			reader := r.peer.Start(t, "hoard", lab.Options{Args: []string{r.Name, r.peer.Addr().String()}, Env: env})
			writer := r.here.Start(t, "drain", lab.Options{Args: []string{r.Name, reader.Line(t)}, Env: env})
			require.Equal(t, []string{"ok", "ok"}, []string{reader.Line(t), writer.Line(t)})
			frozen := remote{Process: reader, route: r}

			tell(reader, "write ", 100) // which stays unread in the ring
			if !c.followed {
				frozen.freeze(t)
			}
			tell(writer, "write ", c.before)
			tell(writer, "drain")
			if c.followed {
				tell(writer, "moved")
				tell(reader, "moved")
				if c.unreadTCP {
					tell(reader, "write ", 100)
				}
				frozen.freeze(t)
			}
			writer.Send(t, fmt.Sprint("leave ", 512*kib))
			counted, err := strconv.Atoi(writer.Line(t))
			require.NoError(t, err)
			require.NoError(t, writer.Wait(t))
			if c.followed {
				require.Greater(t, counted, c.before, "writes go on after the move")
			}

			reader.Signal(syscall.SIGCONT)
			tell(reader, "verify ", counted)
		})
	}
}
