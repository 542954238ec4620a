package setuid

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/verbs"
)

func TestMain(m *testing.M) { lab.Main(m, map[string]lab.Role{"process": processRole}) }

const nobody = 54321

// process is a server or a client, which does what each line of its input says.
type process struct {
	host     string
	listener net.Listener

	mu     sync.Mutex
	conns  []net.Conn // dialed or accepted
	events []string   // of doors
}

func processRole(args []string) error {
	p := &process{host: args[0]}
	rdmanet.Observe(func(e rdmanet.Event) {
		if e.Kind == rdmanet.EventDoorShut || e.Kind == rdmanet.EventDoorOpened {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.events = append(p.events, describe(e.Info))
		}
	})
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		command, arg, _ := strings.Cut(input.Text(), " ")
		answer, err := p.do(command, arg)
		if err != nil {
			return fmt.Errorf("%s: %w", command, err)
		}
		fmt.Println(answer)
	}
	return nil
}

func (p *process) do(command, arg string) (string, error) {
	switch command {
	case "setuid":
		return "", errors.Join(syscall.Setgid(nobody), syscall.Setuid(nobody))
	case "seteuid-and-back":
		return "", errors.Join(syscall.Seteuid(nobody), syscall.Seteuid(0))
	case "probe":
		return fmt.Sprint(errors.Is(verbs.Probe(), verbs.ErrCredentials)), nil
	case "listen":
		return p.listen()
	case "unlisten":
		return "", p.listener.Close()
	case "dial":
		c, err := rdmanet.Dial("tcp", arg)
		if err != nil {
			return "", err
		}
		p.add(c)
		return "", nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch command {
	case "echo":
		for i, c := range p.conns {
			payload := testnet.Payload{Seed: uint64(i), Size: 3000}
			if err := errors.Join(payload.Send(c), payload.Verify(c)); err != nil {
				return "", err
			}
		}
		return "", nil
	case "first":
		return describe(rdmanet.Inspect(p.conns[0])), nil
	case "last":
		return describe(rdmanet.Inspect(p.conns[len(p.conns)-1])), nil
	case "doors":
		return strings.Join(p.events, ", "), nil
	}
	return "", errors.ErrUnsupported
}

func (p *process) add(c net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conns = append(p.conns, c)
}

func (p *process) listen() (string, error) {
	l, err := rdmanet.Listen("tcp", net.JoinHostPort(p.host, "0"))
	if err != nil {
		return "", err
	}
	p.listener = l
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			p.add(c)
			go func() { _, _ = io.Copy(c, c) }()
		}
	}()
	return l.Addr().String(), nil
}

// describe gives the transport if all is well, the bare code for a reason that names the
// change of credentials, and any other reason in full.
func describe(info rdmanet.Info) string {
	switch {
	case info.Reason == nil:
		return info.Transport.String()
	case strings.Contains(errors.Unwrap(info.Reason).Error(), "changed its credentials"):
		return string(info.Code)
	}
	return fmt.Sprintf("%s (%q)", info.Code, errors.Unwrap(info.Reason))
}

// rig is a server and a client on two hosts, both begun as root.
type rig struct {
	t              *testing.T
	server, client *lab.Process
	address        string
}

func start(t *testing.T) *rig {
	here, peer := lab.Guests(t)
	env := []string{"RDMANET_TRANSPORTS=tcp,rdma", "RDMANET_SETUP_TIMEOUT=20s", "RDMANET_STALL_TIMEOUT=5s", "RDMANET_RING_SIZE=32K"}
	on := func(h lab.Host) *lab.Process {
		return h.Start(t, "process", lab.Options{Args: []string{h.Addr().String()}, Env: env})
	}
	return &rig{t: t, server: on(peer), client: on(here)}
}

func (r *rig) ask(p *lab.Process, command string) string {
	r.t.Helper()
	p.Send(r.t, command)
	return p.Line(r.t)
}

func (r *rig) listen() { r.address = r.ask(r.server, "listen") }

// dial makes another connection, and checks the bytes of all.
func (r *rig) dial() {
	r.t.Helper()
	r.ask(r.client, "dial "+r.address)
	r.ask(r.client, "echo")
}

func (r *rig) dialRDMA() {
	r.t.Helper()
	r.dial()
	require.Equal(r.t, "rdma", r.ask(r.client, "last"))
}

// requireRefused dials for long enough that a shut door is tried again several times.
// The first connection may come before the change has been noticed.
func (r *rig) requireRefused(changed *lab.Process) {
	r.t.Helper()
	r.dial()
	for range 5 {
		time.Sleep(500 * time.Millisecond)
		r.dial()
		assert.Equal(r.t, "permission", r.ask(changed, "last"))
	}
	assert.Equal(r.t, "true", r.ask(changed, "probe"))
	doors := ""
	if changed == r.server {
		doors = "permission"
	}
	assert.Equal(r.t, doors, r.ask(changed, "doors"))
}

func TestRDMAChangedCredentialsAreTheReason(t *testing.T) {
	lab.Guests(t)
	scenarios := map[string]func(r *rig){
		"a server, after it listens": func(r *rig) {
			r.listen()
			r.ask(r.server, "setuid")
			r.requireRefused(r.server)
			assert.Equal(r.t, "permission", r.ask(r.server, "first"))
		},
		"a server, before it has used RDMA": func(r *rig) {
			r.ask(r.server, "setuid")
			r.listen()
			r.requireRefused(r.server)
			assert.Equal(r.t, "permission", r.ask(r.server, "first"))
		},
		"a server, between two listeners": func(r *rig) {
			r.listen()
			r.dialRDMA()
			r.ask(r.server, "unlisten")
			r.ask(r.server, "setuid")
			r.listen()
			r.requireRefused(r.server)
		},
		"a server with a stream": func(r *rig) {
			r.listen()
			r.dialRDMA()
			r.ask(r.server, "setuid")
			r.requireRefused(r.server)
			assert.Equal(r.t, "permission", r.ask(r.server, "first"))
		},
		"a server that is root again": func(r *rig) {
			r.listen()
			r.ask(r.server, "seteuid-and-back")
			r.requireRefused(r.server)
		},
		"a client, before it has used RDMA": func(r *rig) {
			r.listen()
			r.ask(r.client, "setuid")
			r.requireRefused(r.client)
			assert.Equal(r.t, "permission", r.ask(r.client, "first"))
		},
		"a client with a stream": func(r *rig) {
			r.listen()
			r.dialRDMA()
			r.ask(r.client, "setuid")
			r.requireRefused(r.client)
			assert.Equal(r.t, "permission", r.ask(r.client, "first"))
		},
		"a client that is root again": func(r *rig) {
			r.listen()
			r.dialRDMA()
			r.ask(r.client, "seteuid-and-back")
			r.requireRefused(r.client)
		},
	}
	// The scenarios mostly wait, so they run side by side.
	var running tasks.Group
	defer running.Wait()
	for name, scenario := range scenarios {
		running.Go(func() { t.Run(name, func(t *testing.T) { scenario(start(t)) }) })
	}
}
