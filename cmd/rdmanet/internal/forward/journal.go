package forward

import (
	"context"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
)

// quiet is how long an event is only counted after one like it has been logged.
const quiet = 10 * time.Second

// journal writes a forwarder's log. Its messages and keys stay for good.
type journal struct {
	log *slog.Logger

	mu      sync.Mutex
	repeats map[event]repeat
}

type event struct {
	message   string
	transport rdmanet.Transport
	code      rdmanet.ReasonCode
}

type repeat struct {
	logged time.Time
	count  int // since then
}

func newJournal(log *slog.Logger) *journal {
	return &journal{log: log, repeats: make(map[event]repeat)}
}

func (j *journal) listening(listen, target Side) {
	j.log.Info("listening", slog.String("address", listen.String()), slog.String("target", target.String()))
	for _, door := range rdmanet.Stats().ShutDoors {
		if door.Listener.String() == listen.Address {
			j.log.Warn("transport unavailable", slog.String("transport", door.Transport.String()),
				slog.String("code", string(door.Code)), slog.String("reason", door.Reason.Error()))
		}
	}
}

func (j *journal) connected(c net.Conn) {
	info, level := rdmanet.Inspect(c), slog.LevelInfo
	attrs := []slog.Attr{slog.String("peer", c.RemoteAddr().String()), slog.String("transport", info.Transport.String())}
	if info.Reason != nil && info.Code != rdmanet.ReasonNotBusy {
		level = slog.LevelWarn
		attrs = append(attrs, slog.String("code", string(info.Code)), slog.String("reason", info.Reason.Error()))
	}
	j.note(level, event{"connected", info.Transport, info.Code}, attrs...)
}

func (j *journal) failed(message string, err error) {
	j.note(slog.LevelWarn, event{message: message, code: rdmanet.CodeOf(err)}, slog.String("error", err.Error()))
}

func (j *journal) draining(open int64) { j.log.Info("draining", slog.Int64("open", open)) }

func (j *journal) stopped(reset int64) {
	stats := rdmanet.Stats()
	var moved uint64
	for _, n := range stats.Moves {
		moved += n
	}
	opened := func(t rdmanet.Transport) slog.Attr { return slog.Uint64(t.String(), stats.Transports[t].Opened) }
	j.log.Info("stopped", opened(rdmanet.RDMA), opened(rdmanet.SharedMemory), opened(rdmanet.TCP),
		slog.Uint64("moved", moved), slog.Int64("reset", reset))
}

// note logs an event that clients can cause at any rate.
func (j *journal) note(level slog.Level, e event, attrs ...slog.Attr) {
	j.mu.Lock()
	r := j.repeats[e]
	r.count++
	due := time.Since(r.logged) >= quiet
	if j.repeats[e] = r; due {
		j.repeats[e] = repeat{logged: time.Now()}
	}
	j.mu.Unlock()
	if due {
		j.log.LogAttrs(context.Background(), level, e.message, append(attrs, slog.Int("count", r.count))...)
	}
}
