package rdmanet_test

import (
	"bytes"
	"fmt"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link/shm"
	"github.com/go-rdma/rdma/internal/process"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// diary collects lines from many goroutines.
type diary struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (d *diary) Write(p []byte) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.text.Write(p)
}

func (d *diary) String() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.text.String()
}

func (d *diary) await(t *testing.T, text string, times int) {
	t.Helper()
	require.Eventually(t, func() bool { return strings.Count(d.String(), text) == times }, testnet.Patience, time.Millisecond, text)
}

func TestObserveFollowsAConnection(t *testing.T) {
	leak.Check(t)
	var events diary
	stop := rdmanet.Observe(func(e rdmanet.Event) {
		rdmanet.Stats() // which must not deadlock
		fmt.Fprintln(&events, e.Local, e.Remote, e.Kind, e.Info.Transport, e.Info.Code)
	})
	defer stop()
	client, _ := testnet.SharedMemory(t).Pair(t)
	defer rdmanet.Resume(rdmanet.SharedMemory)
	assert.Equal(t, 2, rdmanet.Drain(rdmanet.SharedMemory))
	events.await(t, "moved", 2)
	rdmanet.Resume(rdmanet.SharedMemory)
	events.await(t, "returned", 2)
	info := rdmanet.Inspect(client)
	assert.Equal(t, rdmanet.Info{Transport: rdmanet.SharedMemory, RingSize: info.RingSize, Returns: 1}, info)
	require.NoError(t, client.Close())
	stop()
	testnet.TCP().Pair(t)

	var got []string
	for line := range strings.Lines(events.String()) {
		if rest, ok := strings.CutPrefix(line, fmt.Sprint(client.LocalAddr(), " ", client.RemoteAddr())); ok {
			got = append(got, strings.TrimSpace(rest))
		}
	}
	assert.Equal(t, []string{"opened shm", "moved tcp drained", "returned shm", "closed shm"}, got)
	assert.NotContains(t, events.String(), "disabled")
}

func TestShutDoorIsReportedAndOpenedLater(t *testing.T) {
	leak.Check(t)
	n := testnet.SharedMemory(t)
	var events diary
	defer rdmanet.Observe(func(e rdmanet.Event) { fmt.Fprintln(&events, e.Kind, e.Local, e.Info.Transport, e.Info.Code) })()
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	taken, err := shm.Transport{}.Listen(sock.Binding{Addr: sock.AddrPort(plain.Addr())}, nil)
	require.NoError(t, err)
	l := (&rdmanet.ListenConfig{Config: testnet.Config(rdmanet.SharedMemory)}).Wrap(plain)
	defer l.Close()

	doors := rdmanet.Stats().ShutDoors
	require.Len(t, doors, 1)
	assert.Equal(t, l.Addr(), doors[0].Listener)
	assert.Equal(t, rdmanet.ReasonUntrusted, doors[0].Code)
	taken.Close()
	events.await(t, "door-opened", 1)
	assert.Equal(t, fmt.Sprintf("door-shut %v shm untrusted\ndoor-opened %[1]v shm \n", l.Addr()), events.String())
	assert.Empty(t, rdmanet.Stats().ShutDoors)
	n.Connect(t, l)
}

func TestLogsOnlyWhenAsked(t *testing.T) {
	defer slog.SetDefault(slog.Default())
	for level, want := range map[string][2]int{"": {0, 0}, "Warning": {0, 0}, "1": {2, 0}, " debug ": {2, 2}} { //nolint:gocritic // The spaces are a spelling that must work.
		t.Run(level, func(t *testing.T) {
			leak.Check(t)
			t.Cleanup(func() { process.FlushLog(testnet.Patience) })
			var log diary
			slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
			t.Setenv("RDMANET_LOG", level)
			testnet.TCP().Pair(t)
			testnet.SharedMemory(t).Pair(t)
			log.await(t, "\n", want[0]+want[1]) // an accepted connection's event may come after Inspect
			process.FlushLog(testnet.Patience)
			assert.Equal(t, want[0], strings.Count(log.String(), `level=INFO msg="rdmanet: opened" transport=tcp`))
			assert.Equal(t, want[0], strings.Count(log.String(), `code=disabled cause="no faster transport is allowed" remedy=`))
			assert.Equal(t, want[1], strings.Count(log.String(), `level=DEBUG msg="rdmanet: opened" transport=shm`))
			assert.Equal(t, want[0]+want[1], strings.Count(log.String(), "\n"))
		})
	}
}

// shipper is a log's writer that dials its collector at the first record.
type shipper struct {
	address string
	conn    net.Conn
}

func (s *shipper) Write(p []byte) (n int, err error) {
	if s.conn == nil {
		if s.conn, err = rdmanet.Dial("tcp", s.address); err != nil {
			return 0, err
		}
	}
	return s.conn.Write(p)
}

func TestLogHandlerMayDialThroughTheLibrary(t *testing.T) {
	leak.Check(t)
	collector, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer collector.Close()
	out := &shipper{address: collector.Addr().String()}
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(out, nil)))
	t.Setenv("RDMANET_LOG", "info")
	defaults := settings.Default()
	defer process.Configure(&defaults)

	testnet.TCP().Pair(t)
	process.FlushLog(testnet.Patience)
	require.NoError(t, out.conn.Close())
	in, err := collector.Accept()
	require.NoError(t, err)
	defer in.Close()
	log, err := io.ReadAll(in)
	require.NoError(t, err)
	assert.Equal(t, 3, strings.Count(string(log), "rdmanet: opened"), "the pair's ends, and the handler's own")
}
