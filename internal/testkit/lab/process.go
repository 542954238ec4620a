package lab

import (
	"bytes"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab/agent"
)

// ExitError is what [Process.Wait] returns for an unsuccessful exit.
type ExitError = agent.ExitError

// Process is a running role or program. What it starts in the background ends
// with it. The test's cleanup kills it, shows its standard error if the test
// has failed, and fails the test if it reported a data race.
type Process struct {
	name           string
	timeout        time.Duration
	remote         *agent.Process
	stdout, stderr *transcript
}

func startProcess(t testing.TB, stream net.Conn, name string, timeout time.Duration, c agent.Command) *Process {
	t.Helper()
	p := &Process{name: name, timeout: timeout, stdout: newTranscript(), stderr: newTranscript()}
	var err error
	p.remote, err = agent.Start(stream, c, p.stdout, p.stderr)
	require.NoError(t, err, "starting %s", name)
	t.Cleanup(func() { p.end(t) })
	return p
}

func (p *Process) end(t testing.TB) {
	p.Kill()
	if !p.ended(scaled(time.Minute)) {
		t.Errorf("%s survives SIGKILL", p.name)
		p.remote.Abandon()
	}
	stderr := p.Stderr()
	if strings.Contains(stderr, "WARNING: DATA RACE") {
		t.Errorf("%s has a data race", p.name)
	}
	if t.Failed() && stderr != "" {
		t.Logf("standard error of %s:\n%s", p.name, stderr)
	}
}

func (p *Process) ended(limit time.Duration) bool {
	select {
	case <-p.remote.Done():
		return true
	case <-time.After(limit):
		return false
	}
}

func (p *Process) hasEnded() bool {
	select {
	case <-p.remote.Done():
		return true
	default:
		return false
	}
}

// Line returns the next line of standard output, without its newline. It fails
// the test if the process ends or the time limit passes first.
func (p *Process) Line(t testing.TB) string {
	t.Helper()
	timeout := time.After(p.timeout)
	for {
		if line, ok := p.stdout.line(false); ok {
			return line
		}
		select {
		case <-p.stdout.grown:
		case <-p.remote.Done():
			line, ok := p.stdout.line(true)
			if !ok {
				t.Fatalf("%s ended without printing a line (error: %v)", p.name, p.remote.Wait())
			}
			return line
		case <-timeout:
			t.Fatalf("%s printed no line in %v", p.name, p.timeout)
		}
	}
}

// Output returns the standard output so far that Line has not returned.
func (p *Process) Output() string { return p.stdout.String() }

// Stderr returns the standard error so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// Send writes line and a newline to standard input.
func (p *Process) Send(t testing.TB, line string) {
	t.Helper()
	require.NoError(t, p.remote.Input([]byte(line+"\n")), "sending to %s", p.name)
}

// CloseInput closes standard input, after the lines already sent.
func (p *Process) CloseInput() { p.remote.CloseInput() }

// Signal returns once sig has been sent, or the process has ended.
func (p *Process) Signal(sig os.Signal) {
	number, ok := sig.(syscall.Signal)
	if !ok {
		panic("lab: not an operating system signal: " + sig.String())
	}
	p.remote.Signal(number)
}

// Kill sends SIGKILL. It does not wait for the process to end.
func (p *Process) Kill() { p.Signal(os.Kill) }

// Wait returns nil or an [*ExitError] once the process has ended. It fails the
// test if the time limit passes first.
func (p *Process) Wait(t testing.TB) error {
	t.Helper()
	if !p.ended(p.timeout) {
		p.Signal(syscall.SIGQUIT) // a Go program then shows where it is stuck
		p.ended(scaled(time.Second))
		t.Fatalf("%s did not end in %v", p.name, p.timeout)
	}
	return p.remote.Wait()
}

// Pid returns the process's id on its own host.
func (p *Process) Pid() int { return p.remote.Pid() }

// transcript collects output without ever making the process wait.
type transcript struct {
	grown chan struct{}

	mu   sync.Mutex
	text bytes.Buffer
}

func newTranscript() *transcript { return &transcript{grown: make(chan struct{}, 1)} }

func (s *transcript) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case s.grown <- struct{}{}:
	default:
	}
	return s.text.Write(p)
}

func (s *transcript) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

// line takes the first line. At the end of the output it needs no newline.
func (s *transcript) line(atEnd bool) (string, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.text.Len() == 0 || !atEnd && bytes.IndexByte(s.text.Bytes(), '\n') < 0 {
		return "", false
	}
	line, _ := s.text.ReadString('\n')
	return strings.TrimRight(line, "\r\n"), true
}
