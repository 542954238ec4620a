package production

import (
	"bytes"
	"errors"
	"flag"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

var upgrades = flag.Int("upgrades", 0, "connections of each kind in TestUpgradeIsPrompt, which wants a quiet machine")

var inBackground = []string{"RDMANET_UPGRADE=background"}

// A workload has a part for each end of a connection.
type workload struct{ client, server func(net.Conn) error }

func workloads() map[string]workload {
	bulk := testnet.Payload{Seed: 7, Size: 32 << 20}.Bytes()
	write := func(c net.Conn) error {
		_, err := c.Write(bulk)
		return err
	}
	copyTo := func(c net.Conn) error {
		_, err := io.Copy(c, struct{ io.Reader }{bytes.NewReader(bulk)})
		return err
	}
	read := func(c net.Conn) error {
		buf := make([]byte, 64<<10)
		for want := range slices.Chunk(bulk, len(buf)) {
			if _, err := io.ReadFull(c, buf); err != nil || !bytes.Equal(buf, want) {
				return errors.Join(errors.New("the stream is wrong"), err)
			}
		}
		return nil
	}
	duplex := func(c net.Conn) error {
		var writer errgroup.Group
		writer.Go(func() error { return write(c) })
		return errors.Join(read(c), writer.Wait())
	}
	// These go on until the connection has its link, with a message each millisecond.
	ask := func(c net.Conn) error {
		for seed := uint64(0); rdmanet.Inspect(c).Transport == rdmanet.TCP && seed < 1000; seed++ {
			message := testnet.Payload{Seed: seed, Size: 64}
			if _, err := c.Write(message.Bytes()); err != nil {
				return err
			}
			if _, err := io.ReadFull(c, make([]byte, message.Size)); err != nil {
				return err
			}
			time.Sleep(time.Millisecond)
		}
		return c.(rdmanet.Conn).CloseWrite()
	}
	answer := func(c net.Conn) error {
		echoAll(c)
		return nil
	}
	return map[string]workload{
		"client asks": {ask, answer}, "server asks": {answer, ask},
		"upload in one Write": {write, read}, "download in one Write": {read, write},
		"upload by io.Copy": {copyTo, read}, "download by io.Copy": {read, copyTo},
		"both ways at once": {duplex, duplex},
	}
}

// workloadRole serves the workload in its argument.
func workloadRole(args []string) error {
	serve := workloads()[args[0]].server
	_, err := listenAndServe("127.0.0.1", func(c net.Conn) {
		if serve(c) == nil {
			_, _ = io.Copy(io.Discard, c)
		}
	})
	return errors.Join(err, commands{}.serve())
}

func TestUpgradeIsPrompt(t *testing.T) {
	if *upgrades == 0 {
		t.Skip("it measures times: give -upgrades")
	}
	leak.Check(t)
	dialer := rdmanet.Dialer{Config: rdmanet.Config{Upgrade: rdmanet.UpgradeBackground}}
	for name, w := range workloads() {
		t.Run(name, func(t *testing.T) {
			address := lab.Loopback().Start(t, "workload", lab.Options{Args: []string{name}, Env: inBackground}).Line(t)
			var times []time.Duration
			var onTCP []uint64
			linked := make(chan time.Time, *upgrades)
			defer rdmanet.Observe(func(e rdmanet.Event) {
				if e.Kind == rdmanet.EventUpgraded {
					linked <- time.Now()
				}
			})()
			for range *upgrades {
				before, began := rdmanet.Stats().Transports[rdmanet.TCP], time.Now()
				c, err := dialer.Dial("tcp", address)
				require.NoError(t, err)
				t.Cleanup(func() { _ = c.Close() })
				require.NoError(t, w.client(c))
				require.NoError(t, rdmanet.Inspect(c).Reason)
				after := rdmanet.Stats().Transports[rdmanet.TCP]
				times = append(times, (<-linked).Sub(began))
				onTCP = append(onTCP, max(after.BytesRead-before.BytesRead, after.BytesWritten-before.BytesWritten)>>10)
				require.NoError(t, c.Close())
			}
			slices.Sort(times)
			slices.Sort(onTCP)
			t.Logf("link after %v, at most %v; %d KiB by TCP in one direction, at most %d",
				times[len(times)/2], slices.Max(times), onTCP[len(onTCP)/2], slices.Max(onTCP))
			assert.Less(t, slices.Max(times), 100*time.Millisecond)
			assert.LessOrEqual(t, slices.Max(onTCP), uint64(4<<10))
		})
	}
}

// exchangesRole makes connections of one short exchange to itself, on package net or ours.
func exchangesRole(args []string) error {
	listen, dial := net.Listen, net.Dial
	if args[0] == "rdmanet" {
		listen, dial = rdmanet.Listen, rdmanet.Dial
	}
	n, _ := strconv.Atoi(args[1])
	l, err := listen("tcp", "127.0.0.1:0")
	for i := 0; i < n && err == nil; i++ {
		var ends [2]net.Conn
		if ends[0], err = dial("tcp", l.Addr().String()); err != nil {
			return err
		}
		if ends[1], err = l.Accept(); err != nil {
			return err
		}
		message := testnet.Payload{Seed: uint64(i), Size: 200}.Bytes()
		for from, c := range ends {
			_, writeErr := c.Write(message)
			_, readErr := io.ReadFull(ends[1-from], message)
			err = errors.Join(err, writeErr, readErr)
		}
		err = errors.Join(err, ends[0].Close(), ends[1].Close())
	}
	return err
}

// runtimeCalls are those with which Go's runtime schedules goroutines and manages memory.
const runtimeCalls = "futex,nanosleep,sched_yield,epoll_pwait,tgkill,getpid,gettid,rt_sigreturn,rt_sigprocmask,madvise,mmap,munmap"

func TestShortConnectionInBackgroundMakesNoMoreSystemCalls(t *testing.T) {
	strace, err := exec.LookPath("strace")
	if err != nil {
		t.Skip("strace is not installed")
	}
	const few, many = 50, 250
	calls := func(stack string, connections int) int {
		summary := filepath.Join(t.TempDir(), "calls")
		p := lab.Loopback().Start(t, "exchanges", lab.Options{
			Args: []string{stack, strconv.Itoa(connections)}, Env: inBackground,
			Under: []string{strace, "-f", "-c", "-U", "calls,name", "-o", summary, "-e", "trace=!" + runtimeCalls},
		})
		require.NoError(t, p.Wait(t), p.Stderr())
		text, err := os.ReadFile(summary)
		require.NoError(t, err)
		total := regexp.MustCompile(`(\d+) total`).FindSubmatch(text)
		require.NotNil(t, total, string(text))
		n, err := strconv.Atoi(string(total[1]))
		require.NoError(t, err)
		return n
	}
	each := func(stack string) float64 { return float64(calls(stack, many)-calls(stack, few)) / (many - few) }
	plain, ours := each("net"), each("rdmanet")
	t.Logf("both ends of a connection make %.2f system calls with package net, and %.2f in background mode", plain, ours)
	assert.Greater(t, plain, 20.0)
	assert.Less(t, ours, plain+1)
}
