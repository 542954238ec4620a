package process

import (
	"log/slog"
	"sync"
	"time"

	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
)

var (
	logLevel     slog.LevelVar
	logs         logQueue
	startLogging = sync.OnceFunc(func() { ledger.Process.Observe(logEvent) })
)

func configureLog(level slog.Level) {
	logLevel.Set(level)
	if level != settings.LogOff {
		startLogging()
	}
}

func levelOf(e ledger.Event) slog.Level {
	switch {
	case e.Kind == ledger.Moved, e.Kind == ledger.DoorShut && e.Status.Why.Code != reason.SharedPort:
		return slog.LevelWarn
	case e.Kind == ledger.DoorShut, e.Kind == ledger.DoorOpened, e.Kind == ledger.Upgraded, e.Kind == ledger.Returned:
		return slog.LevelInfo
	case e.Kind == ledger.Opened && e.Status.Why != nil && e.Status.Why.Code != reason.NotBusy:
		return slog.LevelInfo
	}
	return slog.LevelDebug
}

// FlushLog waits until the queued records have been logged, or for patience.
func FlushLog(patience time.Duration) { logs.flush(patience) }

func logEvent(e ledger.Event) {
	level := levelOf(e)
	if level < logLevel.Level() {
		return
	}
	record := slog.NewRecord(time.Now(), level, "rdmanet: "+string(e.Kind), 0)
	record.AddAttrs(slog.String("transport", e.Status.Transport.String()), slog.String("local", e.Local.String()))
	if e.Remote != nil {
		record.AddAttrs(slog.String("remote", e.Remote.String()))
	}
	if e.Status.Device != "" {
		record.AddAttrs(slog.String("device", e.Status.Device))
	}
	if e.Kind == ledger.Moved {
		record.AddAttrs(slog.Duration("stall", e.Status.Stall))
	}
	if why := e.Status.Why; why != nil {
		record.AddAttrs(slog.String("code", string(why.Code)), slog.String("cause", why.Cause.Error()), slog.String("remedy", why.Code.Remedy()))
	}
	logs.add(record)
}
