package deployments

import (
	"bytes"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/status"
	"github.com/go-rdma/rdma/rdmanet"
)

const (
	// patience guards against hanging.
	patience = 20 * time.Second
	// patient has a dial wait for its link, however loaded the machine is. So one that waits
	// in vain takes longer than patience.
	patient = "RDMANET_SETUP_TIMEOUT=1m"

	inDial       = "RDMANET_UPGRADE=dial"
	inBackground = "RDMANET_UPGRADE=background"
)

func inBothModes(t *testing.T, test func(t *testing.T, mode string)) {
	t.Parallel()
	for _, mode := range []string{inDial, inBackground} {
		t.Run(strings.TrimPrefix(mode, "RDMANET_UPGRADE="), func(t *testing.T) {
			t.Parallel()
			test(t, mode)
		})
	}
}

func eventually(t *testing.T, check func(t *assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, patience, 10*time.Millisecond)
}

// network is a thread in a network namespace of its own. Nil is the test's, where only
// loopback is used.
type network struct {
	t     *testing.T
	calls chan func()
	tid   int
}

func needs(t *testing.T, program string) {
	if _, err := exec.LookPath(program); err != nil {
		t.Skipf("needs the program %s", program)
	}
}

func newNetwork(t *testing.T) *network {
	needs(t, "ip")
	n := &network{t: t, calls: make(chan func())}
	t.Cleanup(func() { close(n.calls) })
	go func() {
		runtime.LockOSThread()
		for call := range n.calls {
			call()
		}
	}()
	var err error
	if n.do(func() { n.tid, err = unix.Gettid(), unix.Unshare(unix.CLONE_NEWNET) }); err != nil {
		t.Skipf("needs the right to make network namespaces: %v", err)
	}
	n.ip("link set lo up")
	return n
}

// The main thread stays in the test's namespace, which /proc/self shows.
func init() { runtime.LockOSThread() }

func (n *network) do(f func()) {
	if n == nil {
		f()
		return
	}
	done := make(chan struct{})
	n.calls <- func() { defer close(done); f() }
	<-done
}

func (n *network) file() string { return fmt.Sprintf("/proc/%d/task/%d/ns/net", os.Getpid(), n.tid) }

func (n *network) run(input, program string, args ...string) {
	n.t.Helper()
	needs(n.t, program)
	cmd := exec.Command(program, args...)
	cmd.Stdin = strings.NewReader(input + "\n")
	var out []byte
	var err error
	n.do(func() { out, err = cmd.CombinedOutput() })
	require.NoError(n.t, err, "%s: %s", input, out)
}

// ip runs commands of iproute2, separated by semicolons.
func (n *network) ip(commands string) {
	n.t.Helper()
	n.run(strings.ReplaceAll(commands, ";", "\n"), "ip", "-batch", "-")
}

// translate adds a rule of nftables to a NAT hook.
func (n *network) translate(hook, rule string) {
	n.t.Helper()
	n.run(fmt.Sprintf("table ip nat { chain at_%[1]s { type nat hook %[1]s priority 0; %[2]s; }; }", hook, rule), "nft", "-f", "-")
}

func (n *network) set(name, value string) {
	var err error
	n.do(func() { err = os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) })
	require.NoError(n.t, err)
}

// cluster is a router with two pods. The client's has 10.1.0.2 and fd00:1::2, the server's
// 10.2.0.2 and fd00:2::2, and the router the first address of each network.
type cluster struct{ router, client, server *network }

const (
	serverAddress  = "10.2.0.2:8080"
	serviceAddress = "10.96.0.1:80"
	serviceRule    = "ip daddr 10.96.0.1 tcp dport 80 dnat to " + serverAddress
)

func newCluster(t *testing.T) cluster {
	c := cluster{newNetwork(t), newNetwork(t), newNetwork(t)}
	c.router.set("ipv4/ip_forward", "1")
	c.router.set("ipv6/conf/all/forwarding", "1")
	c.router.set("ipv6/conf/default/accept_dad", "0")
	for i, pod := range []*network{c.client, c.server} {
		pod.set("ipv6/conf/default/accept_dad", "0")
		c.router.ip(fmt.Sprintf("link add pod%[1]d type veth peer name eth0 netns %[2]d; link set pod%[1]d up;"+
			"address add 10.%[1]d.0.1/24 dev pod%[1]d; address add fd00:%[1]d::1/64 dev pod%[1]d nodad", i+1, pod.tid))
		pod.ip(fmt.Sprintf("link set eth0 up; address add 10.%[1]d.0.2/24 dev eth0; address add fd00:%[1]d::2/64 dev eth0 nodad;"+
			"route add default via 10.%[1]d.0.1; route add default via fd00:%[1]d::1", i+1))
	}
	return c
}

// folder is one for doors.
type folder string

// newFolder returns one that every user may write to, like /tmp.
func newFolder(t *testing.T) folder {
	dir, err := os.MkdirTemp("", "doors")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	require.NoError(t, os.Chmod(dir, 0o777|os.ModeSticky))
	return folder(dir)
}

func (f folder) setting() string { return "RDMANET_DOOR_DIR=" + string(f) }

func (f folder) names() (names []string) {
	entries, _ := os.ReadDir(string(f))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// listening returns a socket for processes to inherit, and its address.
func (n *network) listening(t *testing.T, address string) (*os.File, string) {
	var l net.Listener
	var err error
	n.do(func() { l, err = net.Listen("tcp", address) })
	require.NoError(t, err)
	defer l.Close()
	file, err := l.(*net.TCPListener).File()
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file, l.Addr().String()
}

// process is a test's handle on a [Node].
type process struct {
	t      *testing.T
	cmd    *exec.Cmd
	rpc    *rpc.Client
	bursts uint64
}

// inherited is the descriptor of the first file that startWith is given.
const inherited = 3

func start(t *testing.T, n *network, env ...string) *process { return startWith(t, n, nil, env...) }

// startWith starts a process. The test fails if that has received a wrong byte by its end.
func startWith(t *testing.T, n *network, files []*os.File, env ...string) *process {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd, stderr := exec.Command(self), new(bytes.Buffer)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "RDMANET_") })
	cmd.Env = append(append(cmd.Env, nodeVariable+"=1", "RDMANET_TRANSPORTS=shm,tcp"), env...)
	cmd.ExtraFiles, cmd.Stderr = files, stderr
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	n.do(func() { err = cmd.Start() })
	require.NoError(t, err)
	p := &process{t: t, cmd: cmd, rpc: rpc.NewClient(pipes{out, in})}
	t.Cleanup(func() {
		if cmd.ProcessState == nil {
			_ = cmd.Process.Signal(unix.SIGCONT)
			s := p.look()
			if assert.Empty(t, s.Faults); t.Failed() {
				t.Logf("process %d: %+v", p.pid(), s)
			}
			p.kill()
		}
		assert.Empty(t, stderr.String())
	})
	return p
}

func (p *process) pid() int { return p.cmd.Process.Pid }

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
}

func (p *process) try(method string, argument, result any) error {
	select {
	case call := <-p.rpc.Go("Node."+method, argument, result, nil).Done:
		return call.Error
	case <-time.After(patience):
		return fmt.Errorf("%s takes more than %v", method, patience)
	}
}

func (p *process) call(method string, argument, result any) {
	p.t.Helper()
	require.NoError(p.t, p.try(method, argument, result), "%s %+v", method, argument)
}

func (p *process) tell(method string, argument any) {
	p.t.Helper()
	p.call(method, argument, new(None))
}

func (p *process) listen(s Socket) (address string) {
	p.t.Helper()
	p.call("Listen", s, &address)
	return address
}

func (p *process) look() (s State) {
	assert.NoError(p.t, p.try("Look", None{}, &s))
	return s
}

// descriptors returns what the process has open, by the text of each one's link.
func (p *process) descriptors() (targets []string) {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.pid()))
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

func (p *process) sockets() int {
	return len(slices.DeleteFunc(p.descriptors(), func(target string) bool { return !strings.HasPrefix(target, "socket:") }))
}

func isForStatus(name string) bool { return strings.HasPrefix(name, status.Prefix) }

// doors returns the names of the process's doors in its own namespace.
func (p *process) doors() []string { return slices.DeleteFunc(p.listening(), isForStatus) }

// statusSockets is 1 while the process answers `rdmanet status`, which takes a goroutine too.
func (p *process) statusSockets() int {
	return len(slices.DeleteFunc(p.listening(), func(name string) bool { return !isForStatus(name) }))
}

// listening returns the names of the process's listening Unix sockets in its own namespace.
func (p *process) listening() (names []string) {
	const listens = "00010000"
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/unix", p.pid()))
	assert.NoError(p.t, err)
	own := p.descriptors()
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); len(f) == 8 && f[3] == listens && slices.Contains(own, "socket:["+f[6]+"]") {
			names = append(names, f[7])
		}
	}
	return names
}

// stream is a connection that a process has dialed.
type stream struct {
	*process
	ID int
}

func (p *process) dial(s Socket) stream {
	p.t.Helper()
	c := stream{process: p}
	p.call("Dial", s, &c.ID)
	return c
}

func (c stream) close() { c.tell("Close", c.ID) }

func (c stream) path() Path { return c.look().Dialed[c.ID] }

// talk sends a burst that no other has the payloads of.
func (c stream) talk() (carried Carried) {
	c.t.Helper()
	c.bursts++
	c.call("Talk", Burst{ID: c.ID, Seed: uint64(c.pid())<<20 + c.bursts}, &carried)
	return carried
}

func (c stream) talkUntil(what string, done func(Carried) bool) Carried {
	c.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(2 * time.Millisecond) {
		if carried := c.talk(); done(carried) {
			return carried
		}
		require.True(c.t, time.Now().Before(deadline), "waited in vain until %s", what)
	}
}

// requireLink keeps the stream busy until a whole burst goes by shared memory, and returns the
// process id of its server.
func (c stream) requireLink() int {
	c.t.Helper()
	carried := c.talkUntil("a burst went by shared memory", func(c Carried) bool { return c.OnMemory == c.Bytes })
	assert.Equal(c.t, linked, c.path().Name)
	return carried.Server
}

// requireTCP keeps the stream busy through its first several tries, and no byte may go by
// shared memory.
func (c stream) requireTCP() {
	c.t.Helper()
	began := time.Now()
	c.talkUntil("time was up", func(carried Carried) bool {
		require.Zero(c.t, carried.OnMemory)
		time.Sleep(10 * time.Millisecond)
		return time.Since(began) > 150*time.Millisecond
	})
}

// requireReasons keeps the stream busy until it has the first reason, and the server's latest
// connection the second. An empty one stands for any.
func (c stream) requireReasons(server *process, dialers, acceptors rdmanet.ReasonCode) {
	c.t.Helper()
	c.requireTCP()
	c.talkUntil(fmt.Sprintf("the reasons were %q and %q", dialers, acceptors), func(carried Carried) bool {
		require.Zero(c.t, carried.OnMemory)
		accepted := server.look().Accepted
		return (dialers == "" || c.path().Name == string(dialers)) && (acceptors == "" || accepted[len(accepted)-1].Name == string(acceptors))
	})
}
