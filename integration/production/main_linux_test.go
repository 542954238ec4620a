package production

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestMain(m *testing.M) {
	lab.Main(m, map[string]lab.Role{
		"echo": echoRole, "sum": sumRole, "crowd": crowdRole, "streams": streamsRole, "streamServer": streamServerRole,
		"workload": workloadRole, "exchanges": exchangesRole, "hold": holdRole,
	})
}

// patient keeps a busy machine from causing a fallback or a move.
var patient = []string{"RDMANET_SETUP_TIMEOUT=20s", "RDMANET_STALL_TIMEOUT=20s"}

// commands are what a role does on a line of input. Each gives one line of output.
type commands map[string]func(arg string) string

func (c commands) serve() error {
	c["usage"] = func(string) string { return measure().String() }
	c["files"] = limitFiles
	c["inherited"] = inherited
	c["open"] = func(string) string {
		open := rdmanet.Stats().Transports
		return fmt.Sprint(open[rdmanet.SharedMemory].Open, open[rdmanet.RDMA].Open, open[rdmanet.TCP].Open)
	}
	c["moves"] = func(string) string { return fmt.Sprint(rdmanet.Stats().Moves) }
	c["returns"] = func(string) string {
		all := rdmanet.Stats().Transports
		return fmt.Sprint(all[rdmanet.SharedMemory].Returns + all[rdmanet.RDMA].Returns)
	}
	c["besides"] = func(name string) string { // the bytes that have gone by other transports
		var n uint64
		for transport, s := range rdmanet.Stats().Transports {
			if transport.String() != name {
				n += s.BytesRead + s.BytesWritten
			}
		}
		return fmt.Sprint(n)
	}
	c["pinned"] = func(string) string { return fmt.Sprint(rdmanet.Stats().PinnedBytes) }
	c["served"] = func(string) string { return fmt.Sprint(served.Load()) }
	c["full"] = func(string) string { return fmt.Sprint(full.Load()) }
	c["doors"] = func(string) string { return fmt.Sprint(len(rdmanet.Stats().ShutDoors)) }
	c["drain"] = func(string) string {
		return strconv.Itoa(rdmanet.Drain(rdmanet.RDMA) + rdmanet.Drain(rdmanet.SharedMemory))
	}
	c["resume"] = func(string) string {
		rdmanet.Resume(rdmanet.RDMA)
		rdmanet.Resume(rdmanet.SharedMemory)
		return "ok"
	}
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		name, arg, _ := strings.Cut(input.Text(), " ")
		fmt.Println(c[name](arg))
	}
	return nil
}

func ask(t *testing.T, p *lab.Process, command string) string {
	t.Helper()
	p.Send(t, command)
	return p.Line(t)
}

// await repeats a command until it has the wanted answer.
func await(t *testing.T, p *lab.Process, command, want string) {
	t.Helper()
	var got string
	eventually(func() bool { got = ask(t, p, command); return got == want })
	require.Equal(t, want, got, command)
}

func outcome(err error) string {
	if err != nil {
		return strconv.Quote(err.Error())
	}
	return "ok"
}

func echoAll(c net.Conn) { echoThrough(c, make([]byte, 4<<10)) }

func echoThrough(c net.Conn, buf []byte) {
	_, _ = io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, buf)
}

// listenAndServe prints its address, and handles connections in the background.
func listenAndServe(host string, handle func(net.Conn)) (net.Listener, error) {
	l, err := rdmanet.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return nil, err
	}
	fmt.Println(l.Addr())
	go serve(l, handle)
	return l, nil
}

// What serve has met so far.
var (
	served atomic.Int64
	full   atomic.Bool // it has run out of descriptors
)

func serve(l net.Listener, handle func(net.Conn)) {
	for {
		switch c, err := l.Accept(); {
		case errors.Is(err, net.ErrClosed):
			return
		case errors.Is(err, syscall.EMFILE):
			full.Store(true)
			time.Sleep(10 * time.Millisecond)
		case err != nil:
			panic(err)
		default:
			served.Add(1)
			go func() {
				defer c.Close()
				handle(c)
			}()
		}
	}
}

// echoRole serves on the host in its argument, and prints the address.
func echoRole(args []string) error {
	if _, err := listenAndServe(args[0], echoAll); err != nil {
		return err
	}
	return commands{}.serve()
}

func startEcho(t *testing.T, h lab.Host, o lab.Options) (server *lab.Process, address string) {
	t.Helper()
	if o.Args == nil {
		o.Args = []string{h.Addr().String()}
	}
	server = h.Start(t, "echo", o)
	return server, server.Line(t)
}

// echo sends a payload to an echo server and checks what comes back.
func echo(c net.Conn, p testnet.Payload) error {
	sent := make(chan error, 1)
	go func() { sent <- p.Send(c) }()
	if err := p.Verify(c); err != nil {
		return err
	}
	return <-sent
}
