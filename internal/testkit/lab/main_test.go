package lab_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

func TestMain(m *testing.M) {
	lab.Main(m, map[string]lab.Role{
		"echo": func(args []string) error {
			fmt.Println(strings.Join(args, ","), os.Getenv("WORD"), os.Getpid())
			_, err := io.Copy(os.Stdout, os.Stdin)
			return err
		},
		"fail": func(args []string) error { return errors.New(args[0]) },
		"uid": func([]string) error {
			fmt.Println(os.Getuid())
			return nil
		},
		"udp-echo": udpEcho,
	})
}

// udpEcho returns the datagrams that reach each address, until its input ends.
func udpEcho(addrs []string) error {
	for _, addr := range addrs {
		c, err := net.ListenPacket("udp", addr)
		if err != nil {
			return err
		}
		go func() {
			buf := make([]byte, 64)
			for {
				n, from, err := c.ReadFrom(buf)
				if err != nil {
					return
				}
				_, _ = c.WriteTo(buf[:n], from)
			}
		}()
	}
	fmt.Println("ready")
	_, err := bufio.NewReader(os.Stdin).WriteTo(io.Discard)
	return err
}

// spy stands in for a test, to see how the lab fails or skips it.
type spy struct {
	testing.TB
	cleanups        []func()
	log             strings.Builder
	failed, skipped bool
}

// observe runs body and its cleanups as a test of its own.
func observe(t *testing.T, body func(testing.TB)) *spy {
	s := &spy{TB: t}
	step := func(f func()) {
		done := make(chan struct{})
		go func() {
			defer close(done)
			f()
		}()
		select {
		case <-done:
		case <-time.After(5 * time.Minute):
			t.Fatal("the observed test hangs")
		}
	}
	step(func() { body(s) })
	for len(s.cleanups) > 0 {
		last := s.cleanups[len(s.cleanups)-1]
		s.cleanups = s.cleanups[:len(s.cleanups)-1]
		step(last)
	}
	return s
}

func (s *spy) Cleanup(f func())          { s.cleanups = append(s.cleanups, f) }
func (s *spy) Failed() bool              { return s.failed }
func (s *spy) Logf(f string, a ...any)   { fmt.Fprintf(&s.log, f+"\n", a...) }
func (s *spy) Errorf(f string, a ...any) { s.Logf(f, a...); s.failed = true }
func (s *spy) Fatalf(f string, a ...any) { s.Logf(f, a...); s.FailNow() }
func (s *spy) Fatal(a ...any)            { s.Fatalf("%s", fmt.Sprint(a...)) }
func (s *spy) FailNow()                  { s.failed = true; runtime.Goexit() }
func (s *spy) Skip(...any)               { s.skipped = true; runtime.Goexit() }
func (s *spy) Skipf(string, ...any)      { s.Skip() }
