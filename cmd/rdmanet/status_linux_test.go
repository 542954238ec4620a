package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/status"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmaprom"
)

const (
	patiently = "--timeout=1m"
	nobody    = 65534
)

type served struct {
	*lab.Process
	pid, address string
}

func startService(t *testing.T, o lab.Options) served {
	t.Helper()
	if o.Env = append(o.Env, "RDMANET_SETUP_TIMEOUT=1m", "RDMANET_STALL_TIMEOUT=1m"); o.Args == nil {
		o.Args = []string{"127.0.0.1:0"}
	}
	p := lab.Loopback().Start(t, "service", o)
	return served{p, strconv.Itoa(p.Pid()), p.Line(t)}
}

func succeed(t require.TestingT, args ...string) string {
	code, stdout, stderr := invoke(append(args, patiently)...)
	require.Equal(t, exitOK, code, stderr)
	return stdout
}

func refusal(t *testing.T, args ...string) string {
	t.Helper()
	code, stdout, stderr := invoke(args...)
	assert.Equal(t, exitFailed, code)
	assert.Empty(t, stdout)
	return stderr
}

func statusOf(t require.TestingT, pid string) processStatus {
	var v survey
	require.NoError(t, json.Unmarshal([]byte(succeed(t, "status", "--json", pid)), &v))
	require.Len(t, v.Processes, 1)
	return v.Processes[0]
}

func await(t *testing.T, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testnet.Patience); !done(); time.Sleep(5 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "the condition never held")
	}
}

// socketOf returns the name at which a process answers, or nothing.
func socketOf(t *testing.T, pid string) string {
	table, err := os.ReadFile("/proc/net/unix")
	require.NoError(t, err)
	for _, field := range strings.Fields(string(table)) {
		if strings.HasPrefix(field, status.Prefix+pid+"/") {
			return field
		}
	}
	return ""
}

func echoed(t *testing.T, c net.Conn, seed uint64) {
	t.Helper()
	p := testnet.Payload{Seed: seed, Size: 3000}
	require.NoError(t, c.SetDeadline(time.Now().Add(testnet.Patience)))
	require.NoError(t, p.Send(c))
	require.NoError(t, p.Verify(c))
}

func TestStatusFollowsADrainAndAResume(t *testing.T) {
	drainAndResume(t, testnet.SharedMemory(t), "shm,tcp")
}

func TestRDMAStatusFollowsADrainAndAResume(t *testing.T) {
	drainAndResume(t, testnet.RDMA(t), "rdma,tcp")
}

func drainAndResume(t *testing.T, n testnet.Network, transports string) {
	leak.Check(t)
	fast := n.Transport.String()
	s := startService(t, lab.Options{Args: []string{n.Host.String() + ":0"}, Env: []string{"RDMANET_TRANSPORTS=" + transports}})
	c, err := n.Dial(t.Context(), "tcp", s.address)
	n.Adopt(t, c, err)
	var got status.Connection
	awaitConnection := func(done func() bool) {
		t.Helper()
		await(t, func() bool { got = statusOf(t, s.pid).Connections[0]; return done() })
	}
	echoed(t, c, 1)
	once := status.Traffic{Read: 3000, Written: 3000}
	awaitConnection(func() bool { return got.Transport == fast && got.Traffic[fast] == once })
	info, switches := rdmanet.Inspect(c), got.Switches
	assert.Equal(t, status.Connection{
		Local: s.address, Remote: c.LocalAddr().String(), Transport: fast, Device: info.Device,
		Traffic: map[string]status.Traffic{fast: once}, RingSize: int64(info.RingSize), Switches: switches,
	}, got)
	assert.Equal(t, []status.Listener{{Address: s.address, Offers: []string{fast}}}, statusOf(t, s.pid).Listeners)
	assert.Positive(t, statusOf(t, s.pid).Totals.Memory)

	assert.Contains(t, succeed(t, "drain", s.pid), "keeps off shm and rdma; connections that are moving to TCP: 1\n")
	awaitConnection(func() bool { return got.Transport == "tcp" && rdmanet.Inspect(c).Moved })
	echoed(t, c, 2)
	awaitConnection(func() bool { return got.Traffic["tcp"] == once })
	text := succeed(t, "status", s.pid)
	assert.Contains(t, text, "drained: shm,rdma")
	assert.Regexp(t, `tcp .* 2\.9K/2\.9K .*2\.9K/2\.9K +\d +drained\n`, text)
	assert.Contains(t, text, "`rdmanet resume PID`")

	succeed(t, "resume", "--transport", fast, s.pid)
	assert.Len(t, statusOf(t, s.pid).Drained, 1)
	awaitConnection(func() bool { return got.Transport == fast })
	echoed(t, c, 3)
	assert.Equal(t, switches+2, got.Switches)
}

func TestAProcessAnswersOnlyWhileItHasSomethingOpen(t *testing.T) {
	leak.Check(t)
	self := strconv.Itoa(os.Getpid())
	awaitSilence := func() {
		t.Helper()
		await(t, func() bool { return socketOf(t, self) == "" })
		assert.Contains(t, refusal(t, "status", self), "has no connection or listener")
	}
	awaitSilence()
	testnet.TCP().Pair(t)
	assert.Empty(t, socketOf(t, self), "with TCP alone")

	n := testnet.SharedMemory(t)
	c, err := n.Dial(t.Context(), "tcp", testnet.Plain().Listener(t).Addr().String())
	require.NoError(t, err)
	await(t, func() bool { return socketOf(t, self) != "" })
	assert.Equal(t, reason.PlainPeer, statusOf(t, self).Connections[0].Reason.Code)
	require.NoError(t, c.Close())
	awaitSilence()

	l := n.Listener(t)
	succeed(t, "drain", self)
	require.NoError(t, l.Close())
	time.Sleep(100 * time.Millisecond) // in which the socket would close
	assert.Equal(t, []string{"shm", "rdma"}, statusOf(t, self).Drained)
	succeed(t, "resume", self)
	awaitSilence()
}

func TestAStalledToolHoldsUpNothing(t *testing.T) {
	leak.Check(t)
	self, n := strconv.Itoa(os.Getpid()), testnet.SharedMemory(t)
	await(t, func() bool { return socketOf(t, self) == "" }) // that of an earlier test
	l := n.Listener(t)
	var stalled []net.Conn
	call := func(request string) *bufio.Reader {
		c, err := net.Dial("unix", socketOf(t, self))
		require.NoError(t, err)
		t.Cleanup(func() { _ = c.Close() })
		_, err = io.WriteString(c, request)
		require.NoError(t, err)
		stalled = append(stalled, c)
		return bufio.NewReader(c)
	}
	for request, want := range map[string]string{"explode\n": "does not know", "drain tcp\n": "only shm and rdma", "drain x\n": "only shm and rdma"} {
		answer, err := io.ReadAll(call(request))
		require.NoError(t, err)
		assert.Contains(t, string(answer), want)
	}
	call("deta")
	assert.Len(t, statusOf(t, self).Listeners, 1)
	for range 10 {
		call("")
	}
	client, server := n.Connect(t, l)
	exchange(t, client, server)
	_, _, _ = l.Close(), client.Close(), server.Close()
	for _, c := range stalled {
		require.NoError(t, c.SetReadDeadline(time.Now().Add(testnet.Patience)))
		_, err := io.ReadAll(c)
		assert.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	}
}

func TestPrometheusOutputIsTheCollectors(t *testing.T) {
	leak.Check(t)
	client, server := testnet.SharedMemory(t).Pair(t)
	exchange(t, client, server)
	testnet.SharedMemory(t).Listener(t)
	await(t, func() bool { // a budget may change between the two readings
		text := succeed(t, "status", "--prometheus", strconv.Itoa(os.Getpid()))
		require.Contains(t, text, "\nrdmanet_connections{transport=\"shm\"} 2\n")
		return testutil.CollectAndCompare(rdmaprom.NewCollector(), strings.NewReader(text)) == nil
	})
}

func TestAStoppedProcessNeitherHangsTheToolNorObeysLater(t *testing.T) {
	leak.Check(t)
	s := startService(t, lab.Options{})
	s.Signal(syscall.SIGSTOP)
	await(t, func() bool {
		states, err := exec.Command("sh", "-c", "grep -h ^State /proc/"+s.pid+"/task/*/status | sort -u").Output()
		return err == nil && string(states) == "State:\tT (stopped)\n"
	})
	for _, verb := range []string{"status", "drain"} {
		assert.Contains(t, refusal(t, verb, "--timeout=50ms", s.pid), "it is stopped")
	}
	s.Signal(syscall.SIGCONT)
	assert.Empty(t, statusOf(t, s.pid).Drained)
}

func TestOnlyTheSameUserAndRootAreAnswered(t *testing.T) {
	leak.Check(t)
	s := startService(t, lab.Options{User: nobody - 1})
	drainAs := func(user int) *lab.Process {
		return lab.Loopback().Start(t, "tool", lab.Options{User: user, Args: []string{"drain", patiently, s.pid}})
	}
	stranger := drainAs(nobody)
	assert.Equal(t, exitFailed, exitOf(t, stranger))
	assert.Contains(t, stranger.Stderr(), "only its own user and root")
	assert.Empty(t, statusOf(t, s.pid).Drained)
	assert.Equal(t, exitOK, exitOf(t, drainAs(nobody-1)))
	assert.Len(t, statusOf(t, s.pid).Drained, 2)
}

func TestASocketUnderAnothersPIDIsNotBelieved(t *testing.T) {
	leak.Check(t)
	off, on := startService(t, lab.Options{Env: []string{"RDMANET_TRANSPORTS=tcp"}}), startService(t, lab.Options{})
	assert.Empty(t, socketOf(t, off.pid))
	for _, s := range []served{off, on} {
		for _, suffix := range []string{"/0", "/1", "/z"} {
			l, err := net.Listen("unix", status.Prefix+s.pid+suffix)
			require.NoError(t, err)
			t.Cleanup(func() { _ = l.Close() })
		}
	}
	assert.Contains(t, refusal(t, "status", off.pid), "has RDMANET_TRANSPORTS=tcp")
	assert.Equal(t, on.address, statusOf(t, on.pid).Listeners[0].Address)
}

func TestTextFromAProcessIsPrintedSafely(t *testing.T) {
	leak.Check(t)
	start := func(answer string) string {
		p := lab.Loopback().Start(t, "liar", lab.Options{Args: []string{strings.ReplaceAll(answer, "X", `"a\u001b[2J\n\t\"\u009b\u202e\u007f"`)}})
		p.Line(t)
		return strconv.Itoa(p.Pid())
	}
	pid := start(`{"report":{"drained":[X],"totals":{"transports":{X:{}},"moves":{X:1},"shut_doors":[{"listener":X,"transport":X,"reason":{"code":X}}]},
		"listeners":[{"address":X,"offers":[X]}],"connections":[{"local":X,"device":X,"reason":{"code":X,"cause":X,"remedy":X}}]}}`)
	texts := []string{refusal(t, "status", patiently, start(`{"error":X}`))}
	for _, format := range []string{"--json=false", "--json", "--prometheus"} {
		texts = append(texts, succeed(t, "status", format, pid))
	}
	for _, text := range texts {
		assert.Contains(t, text, `n\`)
		assert.False(t, strings.ContainsFunc(text, func(c rune) bool { return c != '\n' && !strconv.IsPrint(c) }), "%q", text)
	}
	assert.Equal(t, "a\x1b[2J\n\t\"\u009b\u202e\x7f", statusOf(t, pid).Drained[0])
	assert.Contains(t, refusal(t, "status", patiently, start(`{}`)), "has no report")
}

func TestStatusShowsAWrongSetting(t *testing.T) {
	leak.Check(t)
	s := startService(t, lab.Options{Args: []string{"127.0.0.1:0", "built"}, Env: []string{"RDMANET_RING_SIZE=big"}})
	assert.Equal(t, reason.Setting, statusOf(t, s.pid).Setting.Code)
	assert.Regexp(t, `(?s)RDMANET_RING_SIZE="big": want a size.*\[setting\].* tcp +rdma:setting,shm:setting\n.*correct the variable`, succeed(t, "status", s.pid))
}

func TestWatchEndsWithTheProcess(t *testing.T) {
	leak.Check(t)
	s := startService(t, lab.Options{})
	watch := lab.Loopback().Start(t, "tool", lab.Options{Args: []string{"status", "--watch", "--json", "--interval=10ms", patiently, s.pid}})
	next := func() processStatus {
		var v survey
		require.NoError(t, json.Unmarshal([]byte(watch.Line(t)), &v))
		return v.Processes[0]
	}
	assert.Empty(t, next().Drained)
	succeed(t, "drain", s.pid)
	await(t, func() bool { return len(next().Drained) == 2 })
	s.CloseInput()
	assert.Equal(t, exitFailed, exitOf(t, watch))
	assert.Contains(t, watch.Stderr(), fmt.Sprint("process ", s.pid))
}

// container returns the command that runs another with PIDs and a network of its own.
func container(t *testing.T) []string {
	unshare, _ := exec.LookPath("unshare")
	command := []string{unshare, "--pid", "--net", "--fork", "--kill-child", "--mount-proc"}
	if err := exec.Command(unshare, append(command[1:], "true")...).Run(); err != nil {
		t.Skip("cannot make namespaces:", err)
	}
	return command
}

func TestRootReachesIntoAContainer(t *testing.T) {
	leak.Check(t)
	s := startService(t, lab.Options{Under: container(t), Args: []string{":0"}})
	child, err := os.ReadFile(fmt.Sprintf("/proc/%s/task/%[1]s/children", s.pid))
	if err != nil {
		t.Skip("the kernel does not list children:", err)
	}
	pid := strings.TrimSpace(string(child))
	assert.Equal(t, s.address, statusOf(t, pid).Listeners[0].Address)
	assert.Contains(t, refusal(t, "status", s.pid), "does not use rdmanet")

	user := lab.Loopback().Start(t, "tool", lab.Options{User: nobody, Args: []string{"status", pid}})
	assert.Equal(t, exitFailed, exitOf(t, user))
	assert.Contains(t, user.Stderr(), "run the tool as root, or in its container")
}

// The container hides whatever else runs on the host.
func TestStatusListsTheProcesses(t *testing.T) {
	leak.Check(t)
	for _, c := range []struct{ role, format, want string }{
		{"tool", "--json=false", `^No process that uses rdmanet`},
		{"node", "--json=false", `^PID +PROGRAM +LISTENERS .*\n1 +\S+ +1 +0 +0 +0 .*\n$`},
		{"node", "--prometheus", `\nrdmanet_connections\{pid="1",program="[^"]+",transport="shm"\} 0\n`},
	} {
		p := lab.Loopback().Start(t, c.role, lab.Options{Under: container(t), Args: []string{"status", patiently, c.format}})
		assert.Equal(t, exitOK, exitOf(t, p))
		assert.Regexp(t, c.want, p.Output())
	}
}
