package provider

import (
	"bufio"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/budget"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/testkit/lab"
)

func TestMain(m *testing.M) { lab.Main(m, map[string]lab.Role{"puppet": puppet}) }

// puppet obeys "listen ADDRESS", "try ADDRESS" and "hold ADDRESS", which keeps a
// connection until it fails. It answers "ok" or the code of a reason, and says
// "lost" when a listener fails.
func puppet([]string) error {
	p := New(budget.Pinned(settings.GiB))
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		verb, text, _ := strings.Cut(lines.Text(), " ")
		addr, err := netip.ParseAddrPort(text)
		if err != nil {
			return err
		}
		switch verb {
		case "try":
			err = try(p, addr, rc.Options{})
		case "hold":
			var e *end
			if e, err = dial(p, addr, rc.Options{}); err == nil {
				go func() { <-e.failure; e.close() }()
			}
		case "listen":
			var l rc.Listener
			if l, err = p.Listen(addr, false, rc.Options{}); err == nil {
				go func() { fmt.Println("lost", reason.Of(serve(l)).Code) }()
			}
		}
		if err != nil {
			fmt.Println(reason.Of(err).Code)
		} else {
			fmt.Println("ok")
		}
	}
	return nil
}

func ask(t *testing.T, puppet *lab.Process, verb string, addr netip.Addr) string {
	t.Helper()
	puppet.Send(t, fmt.Sprint(verb, " ", at(addr)))
	return puppet.Line(t)
}

// startServer starts an echoing process on host.
func startServer(t *testing.T, host lab.Host, addr netip.Addr, o lab.Options) *lab.Process {
	t.Helper()
	server := host.Start(t, "puppet", o)
	require.Equal(t, "ok", ask(t, server, "listen", addr))
	// An orderly end frees the port before the next test wants it.
	t.Cleanup(func() {
		server.CloseInput()
		_ = server.Wait(t)
	})
	return server
}
