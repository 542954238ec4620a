package process

import (
	"context"
	"log/slog"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/internal/testkit/leak"
)

type handlerFunc struct {
	slog.Handler
	handle func(slog.Record)
}

func (h handlerFunc) Handle(_ context.Context, r slog.Record) error { h.handle(r); return nil }

func TestStuckHandlerCostsABoundedQueueAndIsToldOfTheLoss(t *testing.T) {
	leak.Check(t)
	defer slog.SetDefault(slog.Default())
	var got, want []string
	stuck, release := make(chan struct{}), make(chan struct{})
	slog.SetDefault(slog.New(handlerFunc{slog.DiscardHandler, func(r slog.Record) {
		if got == nil {
			close(stuck)
			<-release
		}
		got = append(got, r.Message)
		r.Attrs(func(a slog.Attr) bool { got = append(got, a.String()); return true })
	}}))
	var q logQueue
	for i := range 1 + maxQueuedRecords + 7 {
		q.add(slog.Record{Message: strconv.Itoa(i)})
		want = append(want, strconv.Itoa(i))
		<-stuck
	}
	q.flush(time.Millisecond)
	close(release)
	q.flush(time.Minute)
	q.add(slog.Record{Message: "later"})
	q.flush(time.Minute)
	assert.Equal(t, append(want[:1+maxQueuedRecords], "rdmanet: log records dropped", "count=7", "later"), got)
}
